from orchestrator.training.layers import Activations, Layer, Layered  # noqa: F401  # SHIM
