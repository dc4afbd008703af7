"""Runs a function that was written as an Optuna objective."""
