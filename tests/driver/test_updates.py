"""`sweep update`, on the real loop with workers that the test plays."""

import json
import random
from pathlib import Path

import pytest

from orchestrator import api
from orchestrator.commands import steering
from orchestrator.core.errors import SpecError
from orchestrator.core.messages import Action, AttemptEnded
from orchestrator.core.records import Checkpoint
from orchestrator.driver import loop
from orchestrator.spec import edits, loading
from orchestrator.spec.merging import read_document
from tests.support.outlooks import halve_gain_with_each_run
from tests.support.scripted import PATIENCE, driving


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(loop, "POLL_EVERY", 0.02)


def grid(*values):
    return {"space": {"params.x": list(values)}}


def running(cluster, count=2):
    return {job.task.params["params.x"]: job for job in [cluster.take() for _ in range(count)]}


def pause(cluster, job):
    assert cluster.ask(job, 1, 9.0) is Action.PAUSE
    cluster.post(job, Checkpoint("step-1.1.1", 1, 1, True, job.id), AttemptEnded(stopped=True))


def test_wanted_trials_go_on_others_pause_and_the_workers_stay(tmp_path):
    with driving(tmp_path, **grid(1, 2, 3)) as cluster:
        jobs = running(cluster)
        answer = cluster.update(**grid(1, 4))
        assert (
            answer["changes"] == ["space.params.x: [1, 2, 3] -> [1, 4]"]
            and "1 running on and 1 pausing" in answer["text"]
        )
        assert cluster.notices.get(timeout=PATIENCE) == (jobs[2].attempt_id, Action.PAUSE)
        assert cluster.ask(jobs[1], 1, 0.5) is Action.CONTINUE
        pause(cluster, jobs[2])
        new = cluster.take()
        assert (
            new.task.params == {"params.x": 4} and cluster.groups[new.attempt_id] == cluster.groups[jobs[2].attempt_id]
        )
        assert cluster.closed.empty() and cluster.notices.empty()
        cluster.complete(new, 0.1)
        cluster.complete(jobs[1], 0.2)
        cluster.states()
        cluster.driver.journal.flush()
    results = api.results(str(tmp_path / "s"))
    assert [(x["params"]["params.x"], x["attempts"]) for x in results.trials] == [(4, 1), (1, 1)]
    assert results.outcome.find(jobs[2].id).resume_point


def test_an_update_may_let_a_search_stop_by_itself(tmp_path, monkeypatch):
    halve_gain_with_each_run(monkeypatch, steps=1)
    search = {"space": {"params.x": {"uniform": [0, 1]}}, "scheduler": "none"}
    with driving(tmp_path, **search, search={"trials": 50}) as cluster:
        jobs = running(cluster)
        answer = cluster.update(**search, search={"tolerance": 2})
        assert "now searches until more is not worth it" in answer["text"] and "2 running on" in answer["text"]
        for job in jobs.values():
            cluster.complete(job, 0.1)
        cluster.states()
        assert len(cluster.driver.planner.trials) == 2
        assert [stop["reason"] for stop in cluster.driver.planner.stops] == ["tolerance"]


@pytest.mark.parametrize("paused_by_then", [True, False])
def test_a_trial_that_is_wanted_again_goes_on_from_its_checkpoint(tmp_path, paused_by_then):
    with driving(tmp_path, **grid(1, 2)) as cluster:
        jobs = running(cluster)
        cluster.update(**grid(1))
        if paused_by_then:
            pause(cluster, jobs[2])
        cluster.update(**grid(1, 2))
        if not paused_by_then:
            pause(cluster, jobs[2])
        again = cluster.take()
        assert (again.id, again.resume.source) == (jobs[2].id, (jobs[2].id, "step-1.1.1"))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"space": {"params.x": {"uniform": [2, 1]}}}, "params.x"),
        ({"limits.concurrency": 0}, "limits.concurrency"),
        ({"limits.trails": 3}, "Did you mean limits.trials"),
        ({"params.fixed": 2}, "params.fixed is 1 in the running sweep, and 2 here"),
        ({"params.fixed": None}, "params.fixed is 1 in the running sweep, and not set here"),
        ({"objective": {"maximize": "loss"}}, "objective.m"),
        ({"space": {"params.x": [1], "resources.cpus": [1, 64]}}, "can never fit"),
        ({"search.learn_from": ["nowhere"]}, "learn_from"),
        ({"where": "params.x > 7"}, "leaves no trial"),
    ],
)
def test_a_wrong_edit_is_refused_and_changes_nothing(tmp_path, keys, said):
    with driving(tmp_path, **grid(1, 2), **{"params.fixed": 1, "params.x": 0}) as cluster:
        jobs = running(cluster)
        records = cluster.driver.journal.count
        with pytest.raises(SpecError, match=said):
            cluster.update(**keys)
        assert cluster.driver.journal.count == records and cluster.notices.empty()
        for job in jobs.values():
            cluster.complete(job, 1.0)
        assert cluster.states() == ["completed"] * 2


def test_limits_and_the_search_change_through_the_sweeps_address(tmp_path):
    keys = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": 2, "limits.concurrency": 1}
    with driving(tmp_path, **keys) as cluster:
        first = cluster.take()
        answer = steering.update(str(tmp_path / "s"), ["limits.concurrency=2", "search.trials=3"])
        assert answer["changes"] == ["search.trials: 2 -> 3", "limits.concurrency: 1 -> 2"]
        second = cluster.take()
        assert "already" in steering.update(str(tmp_path / "s"), ["search.trials=3"])["text"]
        cluster.complete(first, 1.0)
        third = cluster.take()
        steering.update(str(tmp_path / "s"), ["limits.time=1ms"])
        told = {cluster.notices.get(timeout=PATIENCE) for _ in range(2)}
        assert told == {(job.attempt_id, Action.PAUSE) for job in (second, third)}
        with pytest.raises(SpecError, match="is ending"):
            steering.update(str(tmp_path / "s"), ["search.trials=4"])


def test_code_that_was_edited_meanwhile_renames_no_trial(tmp_path):
    (code := tmp_path / "train.py").write_text("def main(params): pass")
    with driving(tmp_path / "runs", function=f"{code}:main", **grid(1, 2)) as cluster:
        running(cluster)
        code.write_text("def main(params): return 1")
        assert "2 running on and 0 pausing" in cluster.update(**grid(1, 2, 3))["text"]


def test_a_sweep_that_is_not_running_says_so(tmp_path):
    with driving(tmp_path, **grid(1)) as cluster:
        cluster.complete(cluster.take(), 1.0)
        cluster.states()
    with pytest.raises(SpecError, match="is not running"):
        cluster.update(**grid(2))


@pytest.mark.parametrize("scheduler", ["none", "asha", "auto"])
@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_the_sweep_ends_with_what_the_last_asks_for(tmp_path, scheduler, seed):
    draw, jobs = random.Random(seed), {}

    def edit():
        space = {
            "params.cell": draw.sample(range(4), draw.randint(1, 3)),
            "params.x": {"uniform": [0, draw.choice([1, 2])]},
        }
        return {"space": space, "search.trials": draw.randint(2, 4), "seeds": draw.choice([None, 2])}

    with driving(tmp_path, ({"CPU": 3},), scheduler=scheduler, **(keys := edit())) as cluster:
        edits_left = 3
        while not cluster.ended.done():
            while not cluster.assigned.empty() or not (jobs or cluster.ended.done()):
                if not cluster.assigned.empty():
                    job = cluster.take()
                    assert job.id not in {other.id for other in jobs.values()}
                    jobs[job.attempt_id] = job
            if edits_left and jobs and draw.random() < 0.3:
                cluster.update(**(keys := edit()))
                edits_left -= 1
            if jobs:
                job = draw.choice(list(jobs.values()))
                job.resume.step += 1
                action = cluster.ask(job, job.resume.step, job.task.params["params.x"] + 1 / job.resume.step)
                if action or job.resume.step == 3:
                    cluster.post(jobs.pop(job.attempt_id), AttemptEnded(stopped=bool(action)))
        cluster.states()
        cluster.driver.journal.flush()
        assert not cluster.driver.coordinator.failure
    plan = api.plan({key: x for key, x in (cluster.keys | keys).items() if x is not None})
    by_spec, by_folder = api.results(cluster.keys | keys), api.results(str(tmp_path / "s"))
    assert {x.id for x in by_spec.outcome.records} == {x.id for x in by_folder.outcome.records}
    assert {x.state for x in by_spec.outcome.records} <= {"completed", "pruned"}
    assert len({x.group for x in by_spec.outcome.records}) >= sum(cell.size for cell in plan.details.spec.cells)


def test_an_edit_from_another_machine_gives_the_ids_that_a_run_there_would(tmp_path, monkeypatch):
    text = """
        recipe: gpt
        data: {train: text/a.txt, tokenizer: char}
        notify: "true https://example.org/token"
        space:
          data.train: [text/a.txt, text/b.txt]
          data.text: [3.10, 010]
          size: {grid: {small: {model.depth: 1, optimizer.lr: {loguniform: [1e-4, 1e-2]}}, large: {model.depth: [2, 3]}}}
        where: model.depth < 3
    """
    for machine in ("laptop", "job"):
        (tmp_path / machine / "specs").mkdir(parents=True)
        (tmp_path / machine / "specs/s.yaml").write_text(text)
    (tmp_path / "job/specs/text").mkdir()
    for name in "ab":
        (tmp_path / f"job/specs/text/{name}.txt").write_text(name * 100)
    monkeypatch.chdir(tmp_path / "laptop")
    sent = edits.of_document(read_document("specs/s.yaml"))
    assert b"example.org" not in sent and json.loads(sent)
    monkeypatch.chdir(tmp_path / "job")
    edited = loading.from_document(edits.applied(read_document("specs/s.yaml", ["data.text=text"]), sent))
    assert [x.first.id for x in edited.cells] == [x.first.id for x in loading.load(Path("specs/s.yaml")).cells]
    with pytest.raises(SpecError, match="same version"):
        edits.applied(edited.document, b'{"Popen": ["ls"]}')


def test_another_needed_sweep_is_refused_and_a_webhook_is_never_sent():
    running, edited = (read_document({"recipe": "gpt", "needs": {"base": name}}) for name in ("a.yaml", "b.yaml"))
    assert edits.applied(running, edits.of_document(running)).needs == running.needs
    with pytest.raises(SpecError, match="needs.base cannot change"):
        edits.applied(running, edits.of_document(edited))
    with pytest.raises(SpecError, match="notify cannot change"):
        edits.of_overrides(read_document({}, ["notify=curl https://example.org/token"]).overrides)
