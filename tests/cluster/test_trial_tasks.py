"""What names a trial's task in Ray's dashboard, and what keeps its log apart from the next trial's."""

import os
import subprocess
import sys

import pytest
import ray

from orchestrator.cluster import trial_tasks
from orchestrator.cluster.hooks import task_events
from orchestrator.core.assignment import Assignment, Environment, Storage, Task
from orchestrator.core.evaluation import EvaluationTask
from tests.support.simulation import Simulation

SECRET = "0123456789abcdefghijklmnopqrstuvwxyz"
PRINTS_AND_DRAINS = """
import os, sys
from orchestrator.worker.descriptor_filter import DescriptorFilter

descriptor_filter = DescriptorFilter()
for count in range(1, 101):
    os.write(1, b"x" * 99_999 + b"\\n")
    descriptor_filter.drain()
    assert os.path.getsize(sys.argv[1]) == count * 100_000
"""


def name_of(values, **fields):
    secrets = Environment(secrets={"${env:KEY}": SECRET})
    assignment = Assignment("abc", varied_values=values, storage=Storage(sweep="demo"), environment=secrets, **fields)
    return trial_tasks.task_name(assignment)


def test_a_name_has_the_sweep_the_trial_and_only_the_values_that_differ(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path, lambda params, step, state: {"loss": params["lr"]}, steps=1)
    names = []
    work = simulation._worker

    def note_name(attempt, assignment):
        names.append(trial_tasks.task_name(assignment).replace(assignment.id, "ID"))
        return work(attempt, assignment)

    monkeypatch.setattr(simulation, "_worker", note_name)
    simulation.run({"space": {"params.lr": [0.001, 1 / 3], "params.depth": [2]}})
    simulation.run({"space": {"params.lr": [0.5], "params.depth": [2]}})
    assert names == ["sim/ID lr=0.001", "sim/ID lr=0.3333", "sim/ID"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (SECRET, "${env:KEY}"),
        (f"a long text with {SECRET}", "…ng text with ${env:KEY}"),
        ("<b>é\n\x1b", r"<b>é\n\x1b"),
        (os.fsdecode(b"\xff"), r"\udcff"),
    ],
)
def test_a_name_is_one_plain_line_without_any_part_of_a_secret(value, shown):
    assert name_of({"params.text": value}) == f"demo/abc text={shown}"


def test_a_name_is_short_and_tells_a_later_start_and_an_evaluation():
    assert len(name_of({f"params.key{index}": index for index in range(100)})) == 129
    assert name_of({"seed": 1}, start_count=2) == "demo/abc seed=1 (start 2)"
    assert name_of({}, task=Task(evaluation=EvaluationTask(name="judge"))) == "demo/abc (evaluation judge)"


def test_there_are_no_tasks_on_a_cluster_that_records_none(monkeypatch):
    monkeypatch.delenv("RAY_task_events_report_interval_ms", raising=False)
    assert trial_tasks.are_wanted()
    monkeypatch.setenv("RAY_task_events_report_interval_ms", "0")
    assert not trial_tasks.are_wanted()


def test_a_users_actors_are_listed_again_after_the_sweep():
    options = ray._common.ray_option_utils.actor_options
    with task_events.new_actors_unlisted():
        assert not options["enable_task_events"].default_value
    assert options["enable_task_events"].default_value


def test_the_log_has_all_output_once_the_filter_is_drained(tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output:
        subprocess.run([sys.executable, "-c", PRINTS_AND_DRAINS, log], stdout=output, check=True, timeout=100)
