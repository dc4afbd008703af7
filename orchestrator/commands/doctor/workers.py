"""Tries the workers with two real runs of a tiny GPT. The second continues the first, in new processes."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.chains.chain import Chain
from orchestrator.cluster import launch
from orchestrator.commands.doctor.check import Check, failed, passed, skipped
from orchestrator.core.error_text import error_summary
from orchestrator.core.errors import SweepError
from orchestrator.core.formatting import format_count
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import flatten, nest, to_plain
from orchestrator.driver.capacity import Capacity
from orchestrator.outcomes import logged_metrics
from orchestrator.spec.sweep import Spec
from orchestrator.training.devices import UnusableDevice

CHECK_NAMES = ("workers", "collective", "step", "checkpoint")  # each needs those before it
PRELOAD = ["torch", "torch.distributed", "orchestrator.recipes.gpt.run", "torch._dynamo"]
TRIAL_TIMEOUT = 90  # seconds
RUN_TIMEOUT = 240
RUN_TIMEOUT_WITH_AUTOSCALER = 1200
MAX_WORKERS = 8  # without a spec
FIRST_RUN_STEPS = 2
TOTAL_STEPS = 4


class _ProbeRun(NamedTuple):
    """What came of one run of the small sweep."""

    trial: TrialRecord | None  # None if it never started
    passed_checks: set[str]
    problem: str  # empty if nothing went wrong


def small_sweep(scratch: Path) -> dict[str, Any]:
    """Return the spec of one tiny GPT, after writing its text and its callback's file into `scratch`."""
    (scratch / "text.txt").write_text("A sweep's doctor trains on this line.\n" * 2000)
    (scratch / "probe.py").write_text(
        "from orchestrator.training.checkup import Checkup\n\n\nclass Probe(Checkup):\n    pass\n"
    )
    return {
        "name": "sweep-doctor",
        "recipe": "gpt",
        "data": {"train": str(scratch / "text.txt"), "tokenizer": "char"},
        "model": {"depth": 2, "width": 64, "heads": 2, "context": 32},
        "train": {"duration": TOTAL_STEPS, "eval_every": "100%", "batch_size": 1024},
    }


def check_workers(spec: Spec, is_users_spec: bool, scratch: Path, store: str, capacity: Capacity) -> Iterator[Check]:
    """Yield the checks in CHECK_NAMES, from runs of the small sweep in `store` on workers like those of the spec.

    The first run trains a trial halfway, which decides every check but "checkpoint". For that one, a second run adds
    a longer trial to the same sweep, which goes on from the first trial's checkpoint on new workers.
    """
    may_add_nodes = capacity.startable or capacity.open_ended
    run_timeout = RUN_TIMEOUT_WITH_AUTOSCALER if may_add_nodes else RUN_TIMEOUT
    overrides = {
        **_overrides_like(spec, is_users_spec, capacity),
        "store": store,
        "tracking": False,
        "limits": {"retries": 0, "trial_time": TRIAL_TIMEOUT, "time": run_timeout},
        "train.callbacks.probe.class": f"{scratch}/probe.py:Probe",
    }
    first_half = Chain(small_sweep(scratch), overrides | {"train.hard_stop": FIRST_RUN_STEPS})
    second_half = Chain(small_sweep(scratch), overrides | {"train.hard_stop": TOTAL_STEPS})
    shape = capacity.shape(first_half.spec.cells[0].first)

    run = _run_probe(first_half)
    device = run.trial.device if run.trial else None
    precision = run.trial.precision if run.trial else None
    details = {
        "workers": f"{shape}, on {device}",
        "collective": f"a sum over {format_count(shape.workers, 'worker')} is right",
        "step": f"a small GPT trains in {precision}",
        "checkpoint": "saved to the store, and loaded by new workers with the same weights",
    }
    for index, name in enumerate(CHECK_NAMES):
        if name == "checkpoint" and not run.problem:
            run = _run_probe(second_half)
        has_passed = name in run.passed_checks
        if name == "checkpoint" and run.problem:
            has_passed = False  # the final check takes the blame for any problem that no earlier check has shown
        if has_passed:
            yield passed(name, details[name])
        else:
            advice_topic = "device" if UnusableDevice.OPENING in run.problem else name
            yield failed(name, run.problem or "The trial never came to this.", advice_topic)
            yield from skipped(CHECK_NAMES[index + 1 :], lacking=name)
            return


def _overrides_like(spec: Spec, is_users_spec: bool, capacity: Capacity) -> dict[str, Any]:
    """Return overrides that give the small sweep the resources, precision and strategy of one of a spec's trials.

    That is the trial with the most workers. Without a spec from the user, the small sweep gets a worker on each node:
    at least two if they fit, and at most MAX_WORKERS.
    """
    trial = max((planned.first for planned in spec.cells), key=lambda trial: trial.resources.workers)
    values = flatten(trial.shown())
    # What is shown lacks any secret that the spec writes out, so hidden keys are taken as they are written.
    for key, setting in (spec.document.settings | trial.cell.fill(trial.point).fixed).items():
        if key in trial.hidden:
            values[key] = to_plain(setting.value)
    resources = nest(values)["resources"]
    if not is_users_spec and "workers" not in trial.resources.model_fields_set:
        wanted = max(len(capacity.nodes), 2)
        workers = min(wanted, capacity.room(capacity.shape(trial)), MAX_WORKERS)
        resources |= {"workers": max(workers, 1), "placement": "spread"}
    overrides = {"resources": resources, "train.batch_size": 2 * resources["workers"]}
    train = getattr(trial.config, "train", None)
    if train:
        overrides["train.precision"] = train.precision
        overrides["train.strategy"] = train.strategy if train.sharded else "ddp"
    overrides["cache.folder"] = spec.settings.cache.folder
    return overrides


def _run_probe(sweep: Chain) -> _ProbeRun:
    """Run the small sweep quietly, and return which checks have passed and what went wrong, if anything.

    Its callback logs a metric `doctor/NAME` for each check that passes. Those of an earlier run's trial count too.
    """
    logging.disable(logging.WARNING)
    try:
        outcome = launch.run(sweep, progress=False)
    except SweepError as error:
        return _ProbeRun(trial=None, passed_checks=set(), problem=str(error))
    finally:
        logging.disable(logging.NOTSET)
    if outcome.signal:
        raise KeyboardInterrupt

    results = outcome.results
    trial = next((record for record in results.records if record.starts), None)
    if not trial:
        problem = outcome.failure or f"None started within {sweep.spec.settings.limits.time:g} s."
        return _ProbeRun(trial=None, passed_checks=set(), problem=problem)
    logged = logged_metrics.frame(results.store, [record.id for record in results.records], metric_names=None)
    if trial.reason == "trial_time":
        problem = f"It did not end within {TRIAL_TIMEOUT} s."
    elif trial.error:
        problem = error_summary(trial.error)
    else:
        # A trial that cannot go on from another's checkpoint does not fail. It starts over, with this warning.
        started_over_warning = trial.warnings.get("unshared", "")
        problem = outcome.failure or started_over_warning
    passed_checks = {metric.removeprefix("doctor/") for metric in logged["metric"]}
    return _ProbeRun(trial=trial, passed_checks=passed_checks, problem=problem)
