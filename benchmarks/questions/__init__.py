"""Three questions, each answered by a sweep and by an Optuna and transformers script."""
