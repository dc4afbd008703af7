"""Holds the result of a dry run. It is apart from `dry_run`, which imports torch."""

from dataclasses import dataclass


@dataclass
class Footprint:
    """The bytes that the first worker holds. Its shards are never smaller than another worker's."""

    peak: int
    weights: int
    optimizer: int
