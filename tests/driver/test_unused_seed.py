"""A script that is never given the seed stops a sweep with `seeds`."""

import contextlib

import pytest
import yaml

from orchestrator.core.messages import AttemptEnded, Reported
from orchestrator.core.records import Report
from orchestrator.driver.resume import resume
from orchestrator.spec.loading import load
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.simulation import CPU


def run(folder, source="", loss=lambda seed: 1.0, **keys):
    """Run a sweep of six trials, and return why it gave up and how many trials it started."""
    script = folder / "train.py"
    script.write_text(source)
    base = {"name": "s", "recipe": "script", "command": ["python", str(script)], "objective": {"minimize": "loss"}}
    spec = load(base | {"store": str(folder / "runs"), "space": {"params.x": [1, 2]}, "seeds": 3} | keys)
    started = 0
    with contextlib.closing(Journal(SweepStore(spec.settings.store_location, "s"))) as journal:
        coordinator, attempt = resume(spec, journal)
        while attempt and not coordinator.halted:
            started += 1
            coordinator.begin(attempt, 0, CPU)
            coordinator.handle(attempt, Reported(Report(attempt.id, 1, 1, {"loss": loss(attempt.spec.seed)}, 0)))
            coordinator.handle(attempt, AttemptEnded())
            attempt = coordinator.planner.next()
        journal.finish()
    return coordinator.failure, started


def test_it_stops_at_the_first_identical_pair_and_its_line_mends_the_spec(tmp_path):
    failure, started = run(tmp_path)
    assert "never given the seed" in failure and started == 2
    assert run(tmp_path) == (failure, 0)
    assert run(tmp_path, seeds=None) == (None, 1)
    assert run(tmp_path, **yaml.safe_load(failure.splitlines()[-1])) == (None, 6)


def test_a_script_that_gets_no_params_is_told_to_extend_its_command(tmp_path):
    failure, _ = run(tmp_path, arguments="none", **{"resources.env.X": "${params.x}"})
    assert failure.endswith('"--seed={trial.seed}"')


@pytest.mark.parametrize(
    "keys",
    [
        {"params.random_state": "${seed}"},
        {"params.data.fold": "${calc:seed + 1}"},
        {"resources.env.SEED": "s${seed}"},
        {"params.run": "run-{trial.seed}"},
        {"source": "import os; os.environ['SWEEP_TRIAL_SEED']"},
        {"loss": lambda seed: seed},
    ],
)
def test_a_script_that_has_its_seed_or_varies_anyway_runs_on(tmp_path, keys):
    assert run(tmp_path, **keys) == (None, 6)
