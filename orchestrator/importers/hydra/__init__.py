"""`sweep import hydra`: a multirun or an Optuna sweeper's config as a spec."""
