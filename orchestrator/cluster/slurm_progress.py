"""Tells whether a Slurm job has brought its sweep further, so that another job is worth its allocation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.outcomes.proxy_sweeps import rung_stores
from orchestrator.store.cache import SharedCache, unfinished_folder
from orchestrator.store.sweeps import SweepStore
from orchestrator.training.chunk_parts import last_stored_parts

FINISHED = math.inf  # further than any step or chunk
MAX_NEW_BEGINNINGS = 2  # of one trial. One whose inputs change in every job would begin anew for ever


@dataclass
class SavedWork:
    """All that a next job would not do again.

    Attributes:
        positions: How far each piece of work has come. A piece is a trial, an evaluation or a pass over some data.
        new_beginnings: How often each trial has been set back to nothing, by the address of its folder.
    """

    positions: dict[tuple[object, ...], float] = field(default_factory=dict)
    new_beginnings: dict[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, stores: Iterable[SweepStore], job_id: str) -> "SavedWork":
        """Read the work of a chain's sweeps, of their proxies, and of the data that this job has prepared for them."""
        work = cls()
        for store in stores:
            work._add_data(SharedCache(store.files), job_id)
            for sweep in [store, *rung_stores(store)]:
                for trial in sweep.history().trials.values():
                    work._add_trial(sweep.files.address(sweep.trial_folder(trial.id)), trial)
        return work

    def _add_trial(self, address: str, trial: TrialRecord) -> None:
        self.new_beginnings[address] = len(trial.archived_sweeps)
        training = (address, self.new_beginnings[address])
        if trial.state in ENDED:
            self.positions[training] = FINISHED
        elif trial.resume_point:
            self.positions[training] = trial.resume_point.step
        for evaluation in trial.evaluations.values():
            if not evaluation["error"]:
                self.positions[address, evaluation["key"], evaluation["weights"]] = FINISHED

    def _add_data(self, cache: SharedCache, job_id: str) -> None:
        """Add the job's own entries of the cache. The others are those of other sweeps in the same store."""
        for key in cache.keys_built_in_slurm_job(job_id):
            address = cache.files.address(unfinished_folder(key))
            if cache.has(key):
                self.positions[address, None] = FINISHED
            for pass_name, chunk in last_stored_parts(cache.files, unfinished_folder(key)).items():
                self.positions[address, pass_name] = chunk


def obstacle_to_another_job(before: SavedWork, after: SavedWork) -> str | None:
    """Return why a next job would get no further than one that led from `before` to `after`, or None if it would."""
    for address, count in after.new_beginnings.items():
        began_anew_in_this_job = count > before.new_beginnings.get(address, 0)
        if began_anew_in_this_job and count > MAX_NEW_BEGINNINGS:
            return (
                f"The trial in {address} began anew in this job, and has done so {count} times in all. "
                "The job's output says what had changed. Keep that from changing, and give the script to sbatch again."
            )
    for piece, position in after.positions.items():
        if position > before.positions.get(piece, -math.inf):
            return None
    return (
        "No trial ended or saved a later step in this job, and it finished no evaluation and stored no data. "
        "Raise --time, or have the trials save checkpoints."
    )
