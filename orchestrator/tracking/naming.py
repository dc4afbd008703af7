"""Names a run by the values in which its trial differs from the others, and by the start of its id."""

from collections import Counter
from collections.abc import Mapping

from orchestrator.core.formatting import printable
from orchestrator.core.records import Run
from orchestrator.core.replicates import Replicates
from orchestrator.core.stored_axes import dimensions
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_param

MAX_NAME_LENGTH = 120
MAX_VALUE_LENGTH = 24
ID_PREFIX_LENGTH = 6


def varied_keys(invocation: Run) -> list[str]:
    """Return the keys in which the trials of one `sweep run` differ, with `seed` and `fold` last."""
    axes = list(dimensions(invocation.spec.get("space", {})))
    axes_per_key = Counter(axis.key for axis in axes)  # variants may each give a key one value
    keys = [axis.key for axis in axes if axis.varies or axes_per_key[axis.key] > 1]
    replicates = Replicates.of_run(invocation)
    keys += replicates.grid.baseline
    if len(replicates.seeds) > 1:
        keys.append("seed")
    if replicates.folds:
        keys.append("fold")
    return list(dict.fromkeys(keys))


def run_name(trial: TrialRecord, keys: list[str]) -> str:
    """Return a name such as `lr=0.01 depth=4 (3eb213)` from the trial's values for these keys, or else its id."""
    text = describe_values(varied_values(trial, trial.params, keys), keys)
    return f"{text} ({trial.id[:ID_PREFIX_LENGTH]})" if text else trial.id


def varied_values(trial: TrialRecord, params: Mapping[str, object], keys: list[str]) -> dict[str, object]:
    """Return the values that a trial with these params has for these keys. PBT may have changed its stored params."""
    values = {"seed": trial.seed, "fold": trial.fold, **params}
    return {key: values[key] for key in keys if key in values}


def describe_values(values: Mapping[str, object], keys: list[str]) -> str:
    """Return one short line such as `lr=0.01 depth=4`. Each name is long enough to tell it from the other `keys`."""
    short_names = _short_names(keys)
    text = printable(" ".join(f"{short_names[key]}={_value_text(key, value)}" for key, value in values.items()))
    return text if len(text) <= MAX_NAME_LENGTH else text[: MAX_NAME_LENGTH - 1] + "…"


def _short_names(keys: list[str]) -> dict[str, str]:
    """Return the last part of each dotted key, or nearly the whole key where another ends in the same part."""
    last_parts = {key: key.rpartition(".")[2] for key in keys}
    uses = Counter(last_parts.values())
    return {key: part if uses[part] == 1 else key.removeprefix("params.") for key, part in last_parts.items()}


def _value_text(key: str, value: object) -> str:
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.4g}"
    if isinstance(value, str) and len(value) > MAX_VALUE_LENGTH:  # paths and hub names differ at their ends
        return "…" + value[-(MAX_VALUE_LENGTH - 1) :]
    return format_param(key, value, MAX_VALUE_LENGTH)
