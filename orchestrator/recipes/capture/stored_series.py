"""Writes the values of a trial's series into the store, so that another of them can be picked without training."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.encoding import encode_metrics, to_json
from orchestrator.core.series import SERIES_FILE
from orchestrator.recipes.capture.candidates import Candidate
from orchestrator.recipes.capture.evaluations import Measurement, next_step
from orchestrator.recipes.capture.readings import lacks_step
from orchestrator.recipes.capture.spool import Row, Spool
from orchestrator.store.workspace import Workspace

# These sources' steps are batches, so trials with different batch sizes would not meet at the same evaluations.
SOURCES_WITH_BATCH_STEPS = ("wandb", "trainer", "lightning")


def measurement_of(row: Row, candidate: Candidate, is_doubtful: bool = False) -> Measurement:
    """Return one value of a candidate, with the metrics that came with it."""
    has_steps = candidate.label.source not in SOURCES_WITH_BATCH_STEPS
    return Measurement(
        metrics=row.others | {row.objective: row.number},
        named_step=row.step if has_steps else None,
        position=() if lacks_step(candidate.label, row.position) else row.position,
        is_doubtful=is_doubtful,
        read_between=row.read_between,
    )


def measurements_of(objective: str, candidate: Candidate, spool: Spool) -> Iterator[Measurement]:
    """Yield all values of a candidate, in order."""
    if candidate.single_value is not None:
        yield Measurement(metrics={objective: candidate.single_value}, named_step=None, position=())
        return
    members = {series.index for series in candidate.members}
    for row in spool:
        if row.objective == objective and row.series in members:
            yield measurement_of(row, candidate)


def store(candidates: dict[str, list[Candidate]], spool: Spool, workspace: Workspace, counts_reports: bool) -> None:
    """Store the reports that each objective's candidates would give, as lines of JSON."""
    with tempfile.TemporaryDirectory(prefix="sweep-series-") as folder:
        path = Path(folder, SERIES_FILE)
        with path.open("w", encoding="utf-8") as file:
            for objective, listed in candidates.items():
                for candidate in listed:
                    for step, metrics in _reports(measurements_of(objective, candidate, spool), counts_reports):
                        line = [objective, candidate.name, step, encode_metrics(metrics)]
                        file.write(to_json(line) + "\n")
        workspace.files.upload({workspace.store.trial_folder(workspace.trial, SERIES_FILE): path})


def _reports(measurements: Iterator[Measurement], counts_reports: bool) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the step and the metrics of each report. They are counted if the first two name the same step."""
    first_two = list(itertools.islice(measurements, 2))
    stands_still = len(first_two) == 2 and bool(first_two[1].position)
    stands_still = stands_still and first_two[0].named_step == first_two[1].named_step
    step = None
    for measurement in itertools.chain(first_two, measurements):
        step = next_step(None if counts_reports or stands_still else measurement.named_step, step)
        yield step, measurement.metrics
