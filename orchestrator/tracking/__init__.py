"""Copies sweeps from the store to MLflow, W&B and TensorBoard. All that a tracker holds can be rebuilt from there."""
