from orchestrator.search.samplers.interface import MakeSampler, NoPointYet, Sampler  # noqa: F401  # SHIM
from orchestrator.search.samplers.named import named_sampler  # noqa: F401  # SHIM
