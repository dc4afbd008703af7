"""A run's name: the values by which its trial differs from the others, and the start of its id."""

from collections import Counter
from typing import Any

from orchestrator.core.formatting import printable
from orchestrator.core.records import Run
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_param
from orchestrator.outcomes.stored_axes import dimensions

LONGEST, LONGEST_VALUE, OF_THE_ID = 120, 24, 6


def varied_keys(run: Run) -> list[str]:
    axes = list(dimensions(run.spec.get("space", {})))
    times = Counter(axis.key for axis in axes)  # variants may each give a key one value
    keys = [axis.key for axis in axes if axis.varies or times[axis.key] > 1]
    return list(dict.fromkeys(keys + ["seed"] * (len(run.seeds) > 1)))


def run_name(trial: TrialRecord, keys: list[str]) -> str:
    values, lasts = {"seed": trial.seed} | trial.params, Counter(key.rpartition(".")[2] for key in keys)
    short = {key: last if lasts[last := key.rpartition(".")[2]] == 1 else key.removeprefix("params.") for key in keys}
    text = printable(" ".join(f"{short[key]}={_text(key, values[key])}" for key in keys if key in values))
    text = text if len(text) <= LONGEST else text[: LONGEST - 1] + "…"
    return f"{text} ({trial.id[:OF_THE_ID]})" if text else trial.id


def _text(key: str, value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.4g}"
    if isinstance(value, str) and len(value) > LONGEST_VALUE:  # paths and hub names differ at their ends
        return "…" + value[1 - LONGEST_VALUE :]
    return format_param(key, value, LONGEST_VALUE)
