"""Says how often each configuration is repeated. Everything that counts or schedules repeats asks here."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Replicates:
    """The repeats that a spec asks for. A replicate is one trial of a configuration, and is known by its seed.

    A configuration's first replicate is the one that samplers and schedulers see. The others are its "repeats".
    An instance is false when the spec asks for no replicates.
    """

    seeds: tuple[int, ...] = ()
    top: int | None = None  # repeat only this many of the best configurations, once the search has ended

    def __bool__(self) -> bool:
        return bool(self.seeds)

    @property
    def count(self) -> int:
        """The number of trials of a configuration that has all its replicates."""
        return max(len(self.seeds), 1)

    @property
    def first_seed(self) -> int | None:
        """The seed of each configuration's first trial, or None if the spec's own `seed` applies."""
        return self.seeds[0] if self.seeds else None

    @property
    def repeats_only_the_best(self) -> bool:
        """Whether the repeats wait until the search has ended and its best configurations are known."""
        return self.top is not None

    @property
    def certain_count(self) -> int:
        """The number of trials that every configuration is owed, whatever its score."""
        return 1 if self.repeats_only_the_best else self.count

    @property
    def certain_repeat_seeds(self) -> tuple[int, ...]:
        """The seeds of the repeats that every configuration is owed, whatever its score."""
        return () if self.repeats_only_the_best else self.seeds[1:]

    def final_repeats(self, configurations: int | None = None) -> int:
        """Return how many trials run after the search to repeat its `top` best configurations, or 0 without `top`.

        `configurations` is how many the search has, if that is known. There may be fewer than `top`.
        """
        finalists = self.top or 0
        if configurations is not None:
            finalists = min(finalists, configurations)
        return finalists * (self.count - 1)

    def total_trials(self, configurations: int) -> int:
        """Return the number of trials of a sweep with so many configurations."""
        return configurations * self.certain_count + self.final_repeats(configurations)

    def missing_seeds(self, present: Collection[int]) -> list[int]:
        """Return the seeds that a configuration still lacks, in the order in which they should run."""
        return [seed for seed in self.seeds if seed not in present]

    def replicate_seed(self, seed: int) -> int | None:
        """Return a trial's seed if that makes it one of these replicates, and None otherwise."""
        return seed if seed in self.seeds else None


NO_REPLICATES = Replicates()
