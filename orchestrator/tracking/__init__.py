"""Mirrors the store in MLflow. The store is the truth, so all of this can be rebuilt."""
