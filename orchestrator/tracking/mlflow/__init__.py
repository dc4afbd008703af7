"""Shows the store in MLflow."""
