from orchestrator.search.sharing.step_sharing import Sharing  # noqa: F401  # SHIM
