"""A trial that shares steps is the trial that it would have been alone."""

import itertools
import os
import random
from hashlib import sha256
from pathlib import Path

import pytest

from orchestrator.core.records import Log
from orchestrator.planning.plan import SweepPlan
from tests.support import samples
from tests.support.piped import run_sweep, spec_in

SEEDS = range(int(os.environ.get("SWEEP_TEST_SPACES", 2)))
WSD = {"optimizer.schedule": "wsd", "optimizer.warmup": 2, "optimizer.decay": "25%"}


def random_space(generator):
    menus = {
        "train.duration": [8, 9, 12, 15, 16, "1 epoch", "2 epochs", "1500 tokens"],
        "optimizer.decay": [0, 2, 5, "25%", "50%"],
        "optimizer.decay_shape": ["linear", "sqrt", "cosine"],
        "optimizer.min_lr_ratio": [0, 0.5, 1],
        "optimizer.schedule": ["wsd", "constant", "cosine"],
        "train.hard_stop": [None, 3, 4, 6, 7, "50%"],
        "train.skip_steps": [[], [[4, 6]], [[4, 5], [5, 8]], [[7, 9]]],
        "train.eval_every": [2, 3, 4, "50%", "100%"],
        "train.micro_batch_size": [2, 4],
        "optimizer.warmup": [0, 1, 2, "20%"],
    }
    first = generator.choice(list(menus)[:7])
    second = generator.choice([key for key in menus if key != first])
    space = {first: generator.sample(menus[first], 3), second: generator.sample(menus[second], 2)}
    keys = WSD | {"train.duration": 12, "train.eval_every": generator.choice([2, 3, 5]), "model.dropout": 0.2}
    keys |= {
        "train.checkpoint_every": generator.choice([2, 5, "never"]),
        "train.eval_at_start": generator.random() < 0.3,
    }
    keys |= {"train.log_every": generator.choice([1, 4]), "optimizer.lr": generator.choice([0.01, 0.3])}
    keys |= {"checkpoints": {"keep": "all", "save": generator.choice(["best", "all", "last"])}}
    return {key: value for key, value in keys.items() if key not in space} | {"space": space}


def short_gpt(folder):
    spec = samples.gpt(folder)
    text = Path(spec["data"]["train"])
    text.write_text(text.read_text()[:1100])  # nine steps to an epoch
    return {**spec, "train": {"batch_size": 7}, "optimizer": {}}


def facts(results):
    """All that a trial gives, but for its times."""
    logs, found = results.logs(metrics=["train/loss", "train/lr", "train/grad_norm"]), {}
    saves = results.outcome.spec["checkpoints"].get("save", "best")
    for item in results.outcome.ranking.order:
        record = item.trial
        kept = {"best": [item.report], "last": record.reports[-1:], "all": record.reports}[saves]
        folders = [Path(results.outcome.checkpoint(record, report.weights)) for report in kept]
        weights = [sha256(next(folder.glob("*.safetensors")).read_bytes()).hexdigest() for folder in folders]
        reports = [(x.step, x.progress, x.metrics) for x in record.reports]
        logged = sorted(logs[logs["id"] == record.id][["metric", "step", "value"]].itertuples(index=False))
        found[record.id] = {"state": record.state, "reports": reports, "logs": logged, "weights": weights}
    return found


def assert_as_alone(folder, keys, shared, cpus=2):
    alone = run_sweep(folder, keys | {"checkpoints.share": False}, "alone", cpus)
    assert not any(record.origin for record in alone.outcome.records)
    expected = facts(alone)
    assert {x["state"] for x in expected.values()} == {"completed"}
    assert (found := facts(shared)).keys() == expected.keys()
    for name, aspect in itertools.product(expected, ("state", "reports", "logs", "weights")):
        assert found[name][aspect] == expected[name][aspect], (aspect, keys)
    return alone


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_spaces_across_kills(tmp_path, seed, workers):
    generator = random.Random(f"{seed} {workers}")
    keys = short_gpt(tmp_path) | random_space(generator) | {"resources.workers": workers, "limits.retries": 9}
    cpus, killed = workers * generator.choice([1, 2, 3] if workers == 1 else [1, 2]), seed % 2
    if killed:
        messages = iter(range(10**6))
        fatal = set(generator.sample(range(60), 2))
        assert not run_sweep(tmp_path, keys, cpus=cpus, records=generator.randrange(12, 30))
        shared = run_sweep(tmp_path, keys, cpus=cpus, kills=lambda message: next(messages) in fatal)
    else:
        shared = run_sweep(tmp_path, keys, cpus=cpus)
    alone = assert_as_alone(tmp_path, keys, shared)
    planned = SweepPlan(spec_in(tmp_path, keys)).to_json()["steps"]
    assert alone.compute["steps"] == planned["alone"]
    assert killed or shared.compute["steps"] == planned["shared"]


def test_eight_durations_train_three_tenths_of_their_steps_and_a_longer_one_goes_on(tmp_path):
    keys = short_gpt(tmp_path) | WSD | {"optimizer.decay": "10%", "train.eval_every": 20, "train.log_every": 1}
    keys |= {"model.dropout": 0.2, "optimizer.lr": 0.01, "checkpoints.keep": "all"}
    steps, durations = [], list(range(10, 90, 10))
    first = run_sweep(tmp_path, keys | {"space": {"train.duration": durations}}, cpus=2)
    assert (first.compute["steps"], first.disk["forks"]) == (108, 1)
    longest = next(x["id"] for x in first.trials if x["params"]["train.duration"] == 80)
    assert {x["params"]["train.duration"]: x.get("shared") for x in first.trials} == {
        length: {"trial": longest, "steps": length * 9 // 10} if length < 80 else None for length in durations
    }
    keys |= {"space": {"train.duration": [30, 100]}}
    assert SweepPlan(spec_in(tmp_path, keys)).sharing.left == 28
    longer = run_sweep(tmp_path, keys, kills=lambda x: isinstance(x, Log) and steps.append(x.step))
    assert steps == list(range(1, 101))
    assert [x.trained for x in longer.outcome.records] == [3, 28]
    assert longer.logs(longer.outcome.records[1].id, "train/progress")["value"].tolist() == [x / 100 for x in steps]
    assert_as_alone(tmp_path, keys, longer)


@pytest.mark.parametrize("recipe", [samples.classify, samples.chat])
def test_fine_tuning_over_epochs(tmp_path, recipe):
    keys = recipe(tmp_path) | {"train": {"batch_size": 20, "eval_every": "1 epoch"}, "checkpoints.keep": "all"}
    keys |= WSD | {"space": {"train.duration": ["2 epochs", "3 epochs"]}}
    assert "steps" not in SweepPlan(spec_in(tmp_path, keys)).to_json()
    shared = run_sweep(tmp_path, keys)
    alone = assert_as_alone(tmp_path, keys, shared, cpus=1)
    assert (
        shared.compute["steps"]
        == SweepPlan(spec_in(tmp_path, keys)).to_json()["steps"]["shared"]
        < alone.compute["steps"]
    )
    alone_by_id = {record.id: record for record in alone.outcome.records}
    assert {record.id for record in shared.outcome.records} == set(alone_by_id)
    for one in shared.outcome.records:
        other = alone_by_id[one.id]
        stores = [shared.outcome.store, alone.outcome.store]
        files = [store.files.list(store.trial_folder(one.id, "artifacts")) for store in stores]
        assert files[0] == files[1]
        assert set(one.artifacts) == set(other.artifacts) != set()


CALLBACKS = """
import torch, orchestrator

class Shrink(orchestrator.Callback):
    def before_epoch(self, trainer):
        with torch.no_grad():
            next(trainer.model.parameters()).mul_(0.9)

    after_epoch = before_epoch

class Forgetful(orchestrator.Callback):
    steps = 0

    def before_update(self, trainer):
        self.steps += 1
        trainer.optimizer.param_groups[0]["lr"] /= self.steps

class Timed(orchestrator.Callback):
    def before_update(self, trainer):
        trainer.optimizer.param_groups[0]["lr"] *= 10 / trainer.total_steps
"""


@pytest.mark.parametrize(
    ("name", "space", "steps"),
    [
        ("Shrink", {"train.hard_stop": [5, 9, 12]}, 12),
        ("Forgetful", {"train.hard_stop": [5, 12]}, 17),
        ("Timed", {"train.duration": [8, 12]}, 20),
    ],
)
def test_callbacks(tmp_path, name, space, steps):
    (tmp_path / "hooks.py").write_text(CALLBACKS)
    keys = short_gpt(tmp_path) | WSD | {"train.duration": 20, "train.eval_every": 4, "checkpoints.keep": "all"}
    keys = {key: x for key, x in keys.items() if key not in space} | {"space": space, "optimizer.lr": 0.01}
    keys |= {"train.callbacks.own.class": f"{tmp_path}/hooks.py:{name}"}
    shared = run_sweep(tmp_path, keys)
    assert shared.compute["steps"] == steps
    if name == "Shrink":
        keys |= {"space": {"train.hard_stop": [5, 9, 12, 15]}}
        shared = run_sweep(tmp_path, keys)
        assert shared.compute["steps"] == 15
    assert_as_alone(tmp_path, keys, shared, cpus=1)
