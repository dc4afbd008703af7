"""Notices that a sweep repeats a program which is never given the seed, so that its repeats are all the same run."""

import itertools
import os
from collections.abc import Iterator, Sequence

from orchestrator.core.reads import ReadTable
from orchestrator.core.scoring.curve import have_identical_curves
from orchestrator.core.scoring.objective import Objective
from orchestrator.search.candidate import Candidate
from orchestrator.trial.overlay import on_disk


def reason_to_give_up(replicates: Sequence[Candidate], objectives: Sequence[Objective], reads: ReadTable) -> str | None:
    """Return why the sweep must end, if two of a configuration's trials ran alike for want of their seeds."""
    completed = [trial for trial in replicates if trial.record.state == "completed"]
    for one, other in itertools.combinations(completed, 2):
        if one.spec.fold != other.spec.fold or not have_identical_curves(one.record, other.record, objectives):
            continue
        # Two replicates differ in another key than `seed` only if that key refers to it.
        refers_to_seed = one.spec.config != other.spec.config or one.spec.resources != other.spec.resources
        remedy = None if refers_to_seed else one.spec.recipe.how_to_pass_seed(one.spec.config, _code_of(one, reads))
        if remedy is None:
            return None
        return (
            f"The program is never given the seed, and trials {one.record.id} and {other.record.id} have identical "
            f"curves under the seeds {one.spec.seed} and {other.spec.seed}. If it has no seed, remove `seeds`. {remedy}"
        )
    return None


def _code_of(trial: Candidate, reads: ReadTable) -> Iterator[bytes]:
    """Yield the content of each file that counts in the trial's id, and of each local module that it ran."""
    yield from (file.data for file in trial.spec.inputs.values())
    paths = [file.location for file in trial.spec.inputs.values()]
    modules = [
        *trial.record.modules,
        *(read.name for read in reads.select(trial.record.reads) if read.kind == "module"),
    ]
    paths += [os.path.join(trial.spec.code_root, name) for name in modules]
    for path in paths:
        yield on_disk(path) or b""
