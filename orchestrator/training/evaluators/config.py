from orchestrator.training.sections.evaluator import evaluator_path_keys  # noqa: F401  # SHIM
