"""Makes the shorter versions of a training run, on which `proxy: auto` searches.

A rung maps dotted keys to cheaper values. A shorter run has its own whole schedule, since the first steps of a long
run rank learning rates differently from a run that has cooled down.
"""

import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from orchestrator.core.values import is_within
from orchestrator.training import durations

SHARES = (Fraction(1, 16), Fraction(1, 4))  # of the full run's length, for each rung
SCHEDULE_KEYS = ("optimizer.warmup", "optimizer.decay", "train.hard_stop")
NEVER = "never"

Rung = dict[str, Any]


def shorter_runs(
    values: Mapping[str, Any], axes: Collection[str], fewest_steps: int, tokens_per_step: float | None = None
) -> list[Rung]:
    """Return the rungs of shorter runs, the shortest first, or none if the run cannot be shortened.

    Args:
        values: A full trial's dotted keys, with their defaults.
        axes: The keys that no rung may set.
        fewest_steps: A rung that is known to have fewer steps is left out.
        tokens_per_step: The tokens in a step, if the keys alone tell.
    """
    lengths = {key: _parse(values[key]) for key in ("train.duration", *SCHEDULE_KEYS) if values.get(key) is not None}
    duration = lengths["train.duration"]
    if duration.amount == 0 or _continues_saved_run(values):
        return []
    # A share of the run shrinks with it. Any other length has to be set, which an axis rules out.
    to_scale = {key: length for key, length in lengths.items() if length.unit != "%" and length.amount}
    if any(is_within(key, axes) for key in to_scale):
        return []

    rungs = []
    for share in SHARES:
        steps = _known_steps(duration, tokens_per_step)
        if steps is not None and steps * share < fewest_steps:
            continue
        rung = {key: _scaled(length, share) for key, length in to_scale.items()}
        rungs.append(rung | _fewer_evaluations(values, axes, share))
    return rungs


def fewer_rows(values: Mapping[str, Any], axes: Collection[str]) -> list[Rung]:
    """Return rungs with a share of the rows, which shortens a run in epochs whose length is itself an axis.

    There are none if a part of the schedule is given in steps or tokens, since that would not shrink along.
    """
    lengths = [_parse(values[key]) for key in ("train.duration", *SCHEDULE_KEYS) if values.get(key) is not None]
    shrinks_with_rows = all(length.unit in ("epoch", "%") or not length.amount for length in lengths)
    trains = lengths[0].amount > 0
    if not trains or not shrinks_with_rows or is_within("data.sample", axes) or _continues_saved_run(values):
        return []
    return [{"data.sample": float(values["data.sample"] * share)} for share in SHARES]


def _continues_saved_run(values: Mapping[str, Any]) -> bool:
    """Tell whether the trial may go on from a saved step, which a shorter run might end before."""
    loads = values.get("train.load.path") and values.get("train.load.strategy") != "never"
    return bool(loads) and values.get("train.load.trainer") is not False


def _parse(duration: object) -> durations.ParsedDuration:
    return durations.parse(durations.canonical_duration(duration))


def _known_steps(duration: durations.ParsedDuration, tokens_per_step: float | None) -> float | None:
    if duration.unit == "token" and tokens_per_step:
        return float(duration.amount) / tokens_per_step
    return float(duration.amount) if duration.unit == "step" else None


def _scaled(length: durations.ParsedDuration, share: Fraction) -> str:
    amount = length.amount * share
    number = float(amount) if length.unit == "epoch" else math.ceil(amount)
    return durations.canonical_duration(f"{number} {length.unit}s")


def _fewer_evaluations(values: Mapping[str, Any], axes: Collection[str], share: Fraction) -> Rung:
    """Return the key that keeps as many steps between evaluations as the full run has, so that they do not dominate.

    An interval in steps, epochs or tokens does that by itself.
    """
    key = "train.eval_every"
    if values[key] == NEVER or is_within(key, axes):
        return {}
    interval = _parse(values[key])
    if interval.unit != "%":
        return {}
    evaluations = max(math.floor(100 * share / interval.amount), 1)
    percent = math.ceil(100 / evaluations)
    return {key: f"{percent}%"} if percent != interval.amount else {}
