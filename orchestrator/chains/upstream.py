from orchestrator.chains.progress import is_complete  # noqa: F401  # SHIM
