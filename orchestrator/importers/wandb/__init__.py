"""Turns a W&B sweep file into a spec. This is `sweep import wandb`."""
