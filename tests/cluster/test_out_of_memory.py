"""A trial that runs out of memory goes on with a smaller micro batch."""

import pytest
import torch

from orchestrator.core.errors import MicroBatchTooLarge
from orchestrator.core.messages import AttemptEnded, Cancelled, Failed
from orchestrator.recipes.gpt.model import GPT
from tests.support import samples
from tests.support.local import run_trial
from tests.support.scripted import driving

# The last rank's allocator refuses a pass of more than two examples, from the third step on.
GREEDY = """
import orchestrator, torch

class Greedy(orchestrator.Callback):
    def before_train(self, trainer):
        def allocate(module, inputs):
            last = trainer.trial.rank == trainer.trial.world_size - 1
            if last and trainer.step > 2 and len(inputs[0]) > 2:
                print(trainer.trial.id, file=open("failures", "a"), flush=True)
                torch.empty(2**60, dtype=torch.uint8)
        trainer.model.register_forward_pre_hook(allocate)
"""


def test_the_result_is_the_same_and_later_trials_start_there(project, tmp_path):
    spec = samples.gpt(tmp_path) | {"train": {"duration": 6, "batch_size": 16, "checkpoint_every": 2}}
    project.write("greedy.py", GREEDY)
    keys = {"train.callbacks.greedy.class": "greedy.py:Greedy", "train.strategy": "zero3", "resources.workers": 2}
    keys |= {"space": {"optimizer.lr": [0.01, 0.02]}, "limits": {"concurrency": 1, "retries": 0}, "tracking": False}
    project.write("sweep.yaml", spec | keys)
    first = project.run()
    assert "goes on with a micro batch of 2" in first.err and "down to 2" in first.json["warnings"][0]
    found = project.run("space.optimizer.lr=[0.01,0.02,0.03]").by("optimizer.lr")
    assert project.lines("failures") == [found[0.01]["id"]] * 2  # at 8, and at 4
    for rate, trial in found.items():
        expected = run_trial(tmp_path, spec, {"optimizer.lr": rate}).metrics["eval/loss"]
        assert (trial["state"], trial["micro_batch_size"]) == ("completed", 2)
        assert trial["metrics"]["eval/loss"] == pytest.approx(expected, abs=1e-4)


def test_only_trials_of_the_same_shape_are_lowered(tmp_path):
    space = {"model.width": [16, 32], "model.dropout": [0.1, 0.2]}
    keys = samples.gpt(tmp_path) | {"function": None, "space": space, "objective": {"minimize": "eval/loss"}}
    with driving(tmp_path, [{"CPU": 1}], **keys) as cluster:
        cluster.post(cluster.take(), Failed("out of memory", smaller_micro_batch=4), AttemptEnded(group_broken=True))
        told = []
        for _ in range(4):
            assignment = cluster.take()
            told.append((assignment.task.params["model.width"], assignment.options.max_micro_batch_size))
            cluster.post(assignment, Failed("another cause", diverged=True), AttemptEnded())
    assert sorted(told) == [(16, 4), (16, 4), (32, 0), (32, 0)]


def test_one_example_that_does_not_fit_fails_the_trial(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY.replace("> 2:", "> 0:").replace('"failures"', repr(f"{tmp_path}/f")))
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        run_trial(
            tmp_path,
            samples.gpt(tmp_path),
            {"train.callbacks.g.class": f"{tmp_path}/greedy.py:Greedy"},
            max_micro_batch_size=1,
        )


def test_a_cancel_stands_and_a_lowering_that_did_not_help_is_not_kept(tmp_path):
    keys = samples.gpt(tmp_path) | {"function": None, "space": {"optimizer.lr": [0.1, 0.2]}}
    keys |= {"objective": {"minimize": "eval/loss"}}
    lack, ended = Failed("out of memory", smaller_micro_batch=1), AttemptEnded(group_broken=True)
    with driving(tmp_path, [{"CPU": 1}], **keys) as cluster:
        cluster.post(cluster.take(), Cancelled("enough"), lack, ended)
        cluster.post(cluster.take(), lack, ended)
        cluster.post(cluster.take(), Failed("out of memory"), ended)
        assert cluster.states() == ["cancelled", "failed"]
        cluster.driver.journal.finish()  # as a run does at its end. Closing alone drops what is still unwritten
    with driving(tmp_path, [{"CPU": 1}], **keys) as cluster:
        again = cluster.take()
        assert (again.start_count, again.options.max_micro_batch_size) == (3, 0)


def test_a_pipeline_that_runs_out_while_it_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(GPT, "logits", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MicroBatchTooLarge):
        run_trial(tmp_path, samples.gpt(tmp_path), {"train.strategy": "pipeline"})
