"""Tries the workers with two real runs of a tiny GPT. The second continues the first, in new processes."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.chains.chain import Chain
from orchestrator.cluster import launch
from orchestrator.commands.doctor.check import Check, failed, skipped
from orchestrator.core.error_text import error_summary
from orchestrator.core.errors import SweepError
from orchestrator.core.formatting import format_count
from orchestrator.core.trial_record import TrialRecord
from orchestrator.driver.capacity import Capacity
from orchestrator.outcomes import logged_metrics
from orchestrator.spec.sweep import Spec

NAMES = ("workers", "collective", "step", "checkpoint")
PRELOAD = ["torch", "torch.distributed", "orchestrator.recipes.gpt.run", "torch._dynamo"]
TRIAL_PATIENCE, GROUP_PATIENCE, NEW_NODE_PATIENCE = 90, 240, 1200  # seconds
MOST_WORKERS = 8  # without a spec


def small_sweep(scratch: Path) -> dict[str, Any]:
    (scratch / "text.txt").write_text("A sweep's doctor trains on this line.\n" * 2000)
    (scratch / "probe.py").write_text(
        "from orchestrator.training.checkup import Checkup\n\n\nclass Probe(Checkup):\n    pass\n"
    )
    return {
        "name": "sweep-doctor",
        "recipe": "gpt",
        "data": {"train": str(scratch / "text.txt"), "tokenizer": "char"},
        "model": {"depth": 2, "width": 64, "heads": 2, "context": 32},
        "train": {"duration": 4, "eval_every": "100%", "batch_size": 1024},
    }


def _like(spec: Spec, capacity: Capacity, given: bool) -> dict[str, Any]:
    """The keys of the spec's widest trial. If none was `given`: a worker on each node, and two where they fit."""
    trial = max((planned.first for planned in spec.cells), key=lambda x: x.resources.workers)
    resources = dict(trial.shown()["resources"])  # with secrets as their references
    if not given and "workers" not in trial.resources.model_fields_set:
        workers = min(max(len(capacity.nodes), 2), capacity.room(capacity.shape(trial)), MOST_WORKERS)
        resources |= {"workers": max(workers, 1), "placement": "spread"}
    keys = {"resources": resources, "train.batch_size": 2 * resources["workers"]}
    if train := getattr(trial.config, "train", None):
        keys |= {"train.precision": train.precision, "train.strategy": train.strategy if train.sharded else "ddp"}
    return keys | {"cache.folder": spec.settings.cache.folder}


def _run(small: Chain) -> tuple[TrialRecord | None, set[str], str]:
    """Gives the trial if it started, the checks that it passed, and what went wrong."""
    logging.disable(logging.WARNING)
    try:
        outcome = launch.run(small, progress=False)
    except SweepError as error:
        return None, set(), str(error)
    finally:
        logging.disable(logging.NOTSET)
    if outcome.signal:
        raise KeyboardInterrupt
    if not (trial := next((record for record in outcome.results.records if record.starts), None)):
        return None, set(), outcome.failure or f"None started within {small.spec.settings.limits.time:g} s."
    passed = {
        name.removeprefix("doctor/")
        for name in logged_metrics.frame(outcome.results.store, [x.id for x in outcome.results.records], None)["metric"]
    }
    fault = error_summary(trial.error) if trial.error else outcome.failure or trial.warnings.get("unshared", "")
    return trial, passed, f"It did not end within {TRIAL_PATIENCE} s." if trial.reason == "trial_time" else fault


def checks(spec: Spec, given: bool, scratch: Path, store: str, capacity: Capacity) -> Iterator[Check]:
    patience = NEW_NODE_PATIENCE if capacity.startable or capacity.open_ended else GROUP_PATIENCE
    keys = _like(spec, capacity, given) | {"store": store, "tracking": False}
    keys |= {"limits": {"retries": 0, "trial_time": TRIAL_PATIENCE, "time": patience}}
    keys |= {"train.callbacks.probe.class": f"{scratch}/probe.py:Probe"}
    first, second = (Chain(small_sweep(scratch), keys | {"train.hard_stop": stop}) for stop in (2, 4))
    shape = capacity.shape(first.spec.cells[0].first)
    trial, passed, fault = _run(first)
    details = {
        "workers": f"{shape}, on {trial and trial.device}",
        "collective": f"a sum over {format_count(shape.workers, 'worker')} is right",
        "step": f"a small GPT trains in {trial and trial.precision}",
        "checkpoint": "saved to the store, and loaded by new workers with the same weights",
    }
    for at, name in enumerate(NAMES):
        if name == "checkpoint" and not fault:
            _, passed, fault = _run(second)
        if name == "workers" and trial and trial.device == "cpu" != shape.device:
            yield failed(name, f"Their torch cannot use their {shape.device}, so they train on the CPU.", "device")
        elif name in passed and not (name == "checkpoint" and fault):
            yield Check(name, "ok", details[name])
        else:
            yield from [failed(name, fault or "The trial never came to this."), *skipped(NAMES[at + 1 :], name)]
            return
