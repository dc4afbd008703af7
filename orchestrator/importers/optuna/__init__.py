"""Converts an Optuna objective, and the study that its file sets up."""
