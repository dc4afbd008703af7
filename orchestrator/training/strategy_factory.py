"""Chooses the class that implements `train.strategy`."""

from orchestrator.training.sharding import ShardedStrategy
from orchestrator.training.strategies import Strategy


def strategy_class(name: str) -> type[Strategy]:
    """Return the class for a value of `train.strategy`."""
    if name == "pipeline":
        from orchestrator.training.pipeline.strategy import PipelineStrategy  # torch's pipelining is slow to import

        return PipelineStrategy
    return {"ddp": Strategy, "zero2": ShardedStrategy, "zero3": ShardedStrategy}[name]
