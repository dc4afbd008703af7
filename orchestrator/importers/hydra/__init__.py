"""Turns a Hydra multirun, or the config of its Optuna sweeper, into a spec. This is `sweep import hydra`."""
