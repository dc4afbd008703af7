"""Holds what is known of a worker's memory without torch, so that `sweep plan` can import it."""

from dataclasses import dataclass

LOSS_CHUNK = 2**26  # the most logits that the loss holds in 32 bits at one time


@dataclass
class Footprint:
    """The bytes that rank 0 holds in a dry run. No other rank has larger shards."""

    peak: int
    weights: int
    optimizer: int
