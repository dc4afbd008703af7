import math
import shutil
import textwrap

import pytest
import torch

from orchestrator.core.errors import Diverged, SpecError, TrialError
from orchestrator.core.messages import Cancelled
from orchestrator.core.records import Report
from orchestrator.training.durations import RunLength
from orchestrator.training.optimizers import build_optimizer
from orchestrator.training.schedule import Schedule
from orchestrator.training.sections.optimizer import Optimizer
from orchestrator.trial.worker_cache import WorkerCache
from tests.support.local import run_trial

CALLBACKS = """
import torch
from orchestrator import Callback

class Recorder(Callback):
    def __init__(self, name, file):
        self.name, self.file, self.steps = name, file, 0
    def note(self, text):
        print(self.name, text, file=open(self.file, "a"))
    def before_train(self, trainer): self.note(f"train {self.steps}")
    def after_load(self, trainer, folder): self.note("load")
    def after_save(self, trainer, folder): self.note("save")
    def after_step(self, trainer): self.steps += 1
    def close(self, trainer): self.note("close")
    def state_dict(self): return {"steps": self.steps}
    def load_state_dict(self, state): self.steps = state["steps"]

class LastRankCancels(Callback):
    def after_step(self, trainer):
        for reduce in ("mean", "sum", "max", "l2"):
            trainer.record(reduce, torch.tensor(3.0 + trainer.trial.rank), reduce)
        if trainer.trial.rank == trainer.trial.world_size - 1 and trainer.step == 3:
            trainer.cancel("enough")

class Poison(Callback):
    def before_step(self, trainer):
        if trainer.step == 2:
            next(trainer.model.parameters()).data.fill_(float("nan"))

class Broken(Callback):
    def on_metrics(self, trainer, step, metrics):
        raise KeyError("in the background")
"""


@pytest.fixture
def callback(tmp_path):
    (path := tmp_path / "hooks.py").write_text(textwrap.dedent(CALLBACKS))
    return lambda name, **rest: {"class": f"{path}:{name}", **rest}


@pytest.mark.parametrize(
    ("duration", "steps"),
    [("7 steps", 7), ("2 epochs", 20), ("0.55 epochs", 6), ("1K tokens", 16), ("10%", 5), ("1%", 1)],
)
def test_durations_round_up(duration, steps):
    assert RunLength(steps_per_epoch=10, tokens_per_step=64.0, length="50 steps").steps(duration) == steps


@pytest.mark.parametrize(
    ("shape", "factors"),
    [
        ("cosine", [1, 0.8682, 0.55, 0.2318, 0.1, 0.1]),
        ("linear", [1, 0.775, 0.55, 0.325, 0.1, 0.1]),
        ("constant", [1] * 6),
    ],
)
def test_schedules(shape, factors):
    assert [Schedule(shape, 2, 4, 0.1).factor(step) for step in range(1, 9)] == pytest.approx(
        [0.5, 1, *factors], abs=1e-4
    )


def test_groups_and_decay():
    parameters = {
        name: torch.nn.Parameter(torch.ones(shape))
        for name, shape in {"a.w": (2, 2), "a.scale": 2, "b.w": (2, 2)}.items()
    }
    options = Optimizer(
        lr=1, weight_decay=0.5, groups=[{"match": "b.", "lr": 2}, {"match": ".w", "lr": 3, "weight_decay": 0.1}]
    )
    groups = build_optimizer(parameters, options).param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(3, 0.1), (1, 0), (2, 0.5)]


def test_a_group_that_matches_nothing_is_an_error(tmp_path, gpt):
    with pytest.raises(TrialError, match="nowhere"):
        run_trial(tmp_path, gpt, {"optimizer.groups": [{"match": "nowhere", "lr": 1}]})


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"train.eval_every": 4, "train.eval_at_start": True}, [0, 4, 6]),
        ({}, [3, 6]),
        ({"train.duration": 0}, [0]),
        ({"train.hard_stop": 4}, [3, 4]),
    ],
)
def test_when_it_evaluates(tmp_path, gpt, options, steps):
    assert [report.step for report in run_trial(tmp_path, gpt, options).of(Report)] == steps


def test_without_evaluation_the_training_loss_and_the_weights_remain(tmp_path, gpt):
    outcome = run_trial(tmp_path, gpt, {"train.eval_every": "never", "train.log_every": 4})
    assert outcome.metrics["train/loss"] == outcome.logged("train/loss")[6] and "eval/loss" not in outcome.metrics
    assert outcome.tensors()
    assert list(outcome.logged("train/lr")) == [1, 2, 3, 4, 5, 6]
    assert outcome.logged("train/tokens") == {4: 4 * 7 * 16, 6: 6 * 7 * 16} and outcome.logged(
        "throughput/tokens_per_second"
    )


def test_evaluation_and_hard_stops_leave_training_alone(tmp_path, gpt):
    losses = run_trial(tmp_path, gpt, {"model.dropout": 0.2, "train.eval_every": 6}).logged("train/loss")
    stopped = run_trial(tmp_path, gpt, {"model.dropout": 0.2, "train.eval_every": 1, "train.hard_stop": 4})
    assert stopped.logged("train/loss") == {step: losses[step] for step in range(1, 5)}


def test_evaluation_counts_the_short_last_batch(tmp_path, gpt):
    losses = [run_trial(tmp_path, gpt, {"train.eval_batch_size": size}).metrics["eval/loss"] for size in (1, 50, 1000)]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-6)


def test_a_skipped_step_uses_its_batch_and_makes_no_update(tmp_path, gpt):
    frozen = run_trial(tmp_path, gpt, {"optimizer.lr": 0}).logged("train/loss")
    skipping = run_trial(tmp_path, gpt, {"train.skip_steps": [[1, 4]]})
    assert list(skipping.logged("train/loss")) == [4, 5, 6] and skipping.logged("train/loss")[4] == frozen[4]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lower_precision_is_close_but_not_the_same(tmp_path, gpt, precision):
    exact, lower = (run_trial(tmp_path, gpt, {"train.precision": x}) for x in ("fp32", precision))
    assert 0 < abs(exact.metrics["eval/loss"] - lower.metrics["eval/loss"]) < 0.05
    assert lower.logged("train/grad_norm")[1] == pytest.approx(exact.logged("train/grad_norm")[1], rel=0.05)


def test_callbacks_run_in_order_and_keep_their_state(tmp_path, gpt, callback):
    file = str(tmp_path / "notes")
    hooks = {
        name: callback("Recorder", args={"name": name, "file": file}, priority=x)
        for name, x in (("b", 0), ("a", 0), ("c", 5))
    }
    run_trial(
        tmp_path,
        gpt,
        {"train.callbacks": hooks},
        resume=run_trial(tmp_path, gpt, {"train.callbacks": hooks}, pause_at=2),
    )
    events = ["train 0", "save", "close", "load", "train 2", "close"]
    assert (tmp_path / "notes").read_text().splitlines() == [f"{name} {event}" for event in events for name in "cba"]


def test_all_ranks_agree_on_a_cancellation_and_on_metrics(tmp_path, gpt, callback):
    options = {"train.callbacks.stop": callback("LastRankCancels"), "train.cancel_check_every": 2}
    outcome = run_trial(tmp_path, gpt, options, workers=2)
    assert outcome.of(Cancelled)[0].text == "Cancelled at step 4: enough" and outcome.of(Report)[-1].step == 4
    assert [outcome.logged(reduce)[1] for reduce in ("mean", "sum", "max", "l2")] == [3.5, 7, 4, 5]


@pytest.mark.parametrize("background", [True, False])
def test_divergence_names_its_step_and_a_background_error_is_raised(tmp_path, gpt, callback, background):
    options = {"train.bookkeeping.async": background}
    with pytest.raises(Diverged, match="nan at step 2"):
        run_trial(tmp_path, gpt, {**options, "train.callbacks.x": callback("Poison")})
    with pytest.raises(KeyError, match="in the background"):
        run_trial(tmp_path, gpt, {**options, "train.callbacks.x": callback("Broken")})


def test_loading_from_a_path(tmp_path, gpt):
    whole, paused = run_trial(tmp_path, gpt), run_trial(tmp_path, gpt, pause_at=2)
    (paused.checkpoint.parent / "step-99-unfinished").mkdir()
    continued = run_trial(tmp_path, gpt, {"train.load.path": str(paused.checkpoint.parent)})
    assert list(continued.logged("train/loss")) == [3, 4, 5, 6] and continued.metrics == whole.metrics
    path = {"train.load.path": str(paused.checkpoint)}
    assert run_trial(tmp_path, gpt, {**path, "train.load.strategy": "never"}).logged("train/loss") == whole.logged(
        "train/loss"
    )
    exported = run_trial(tmp_path, gpt, {"train.load.path": str(whole.weights), "train.duration": 0})
    assert exported.metrics["eval/loss"] == whole.metrics["eval/loss"]
    with pytest.raises(SpecError, match=r"model.depth is 3, but .* was saved with 2"):
        run_trial(tmp_path, gpt, {**path, "model.depth": 3})
    with pytest.raises(TrialError, match="other data"):
        run_trial(tmp_path, gpt, {**path, "data.validation_fraction": 0.2})
    warm = run_trial(
        tmp_path,
        gpt,
        {**path, "data.validation_fraction": 0.2, "train.load.trainer": False, "train.load.optimizer": False},
    )
    assert warm.logged("train/loss")[1] < whole.logged("train/loss")[1]


def test_the_evaluators_agree_with_plain_transformers(tmp_path, gpt):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (tmp_path / "docs.csv").write_text("text\nthe object\nan item\n")
    rows = [
        '{"question": "the obj", "choices": ["e", "is it"], "answer": 1}',
        '{"question": "a", "choices": ["name"], "answer": 0}',
    ]
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    sources = {"docs": str(tmp_path / "docs.csv"), "unreached": str(tmp_path / "text.txt")}
    evaluators = {"lm": {"type": "lm", "sources": sources, "limit": 2, "every": 2}}
    evaluators["quiz"] = {"type": "choice", "tasks": {"own": str(tmp_path / "quiz.jsonl")}, "lazy": True}
    outcome = run_trial(tmp_path, gpt, {"train.evaluators": evaluators}, workers=2)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(outcome.weights),
        AutoTokenizer.from_pretrained(outcome.weights),
    )

    def loss(text, scored):
        tokens = torch.tensor(tokenizer.encode(text))
        return torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, -scored - 1 : -1], tokens[-scored:], reduction="sum"
        ).item()

    short, long = loss("the obj e", 2), loss("the obj is it", 6)
    expected = {"lm/docs/loss": (loss("the object", 9) + loss("an item", 6)) / 15}
    expected |= {"quiz/own/accuracy": long < short, "quiz/own/accuracy_norm": long / 5 < short}
    expected["quiz/own/bits_per_byte"] = (long / 5 + loss("a name", 5) / 4) / 2 / math.log(2)
    assert {key: outcome.metrics[f"eval/{key}"] for key in expected} == pytest.approx(
        {k: float(x) for k, x in expected.items()}, abs=1e-4
    )
    assert not any("unreached" in key for key in outcome.metrics)
    assert [report.step for report in outcome.of(Report)] == [2, 3, 4, 6]


def test_compiling_keeps_the_result_and_its_graphs_reach_the_store(tmp_path, gpt):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    options, kept = {"model.depth": 1, "train.eval_every": "never", "train.compile": True}, WorkerCache()
    compiled = run_trial(tmp_path, gpt, options, kept=kept)
    torch.testing.assert_close(
        compiled.tensors(), run_trial(tmp_path, gpt, {**options, "train.compile": False}).tensors(), atol=2e-3, rtol=0
    )
    stored = [name for name in compiled.store.files.list(".cache") if name.startswith("compiler-")]
    assert any(name.endswith(".so") for name in stored) and not any(name.endswith(".lock") for name in stored)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run_trial(tmp_path, gpt, {**options, "optimizer.lr": 0.02}, kept=kept).metrics != compiled.metrics


@pytest.mark.parametrize(("recipe", "allowed"), [("gpt", True), ("classify", False)])
def test_cudnn_attention_is_off_only_while_widths_vary(tmp_path, request, recipe, allowed):
    (tmp_path / "attention_probe.py").write_text(
        "import torch, orchestrator\n"
        "class Kernels(orchestrator.Callback):\n"
        "    def before_step(self, trainer): trainer.record('cudnn', torch.backends.cuda.cudnn_sdp_enabled())\n"
    )
    options = {"train.callbacks.kernels.class": f"{tmp_path}/attention_probe.py:Kernels"}
    assert set(run_trial(tmp_path, request.getfixturevalue(recipe), options).logged("cudnn").values()) == {allowed}
    assert torch.backends.cuda.cudnn_sdp_enabled()
