"""Keeps the values that PBT chose when a program loads the optimizer and the schedule of another trial, the donor.

The variable SWEEP_MUTATION is set under a scheduler that changes values. It is empty at an ordinary start or resume,
where nothing is changed. At a start from a donor it holds JSON: the donor's and the new number for each changed key.

Each saved optimizer then also holds the values that it was built with. Comparing those to the fresh optimizer's shows
what the mutation has changed, whatever formula the program applies to its params.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

Group = dict[str, Any]  # one of an optimizer's `param_groups`

VARIABLE = "SWEEP_MUTATION"
BUILT_PREFIX = "sweep_built_"  # of the keys that a saved group gains
SCALED_KEYS = ("lr", "weight_decay")  # a schedule multiplies these
SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")
# What torch's schedules work out from their arguments, and the arguments that are no settings.
DERIVED_SETTINGS = ("base_lrs", "max_lrs", "min_lrs", "total_size", "step_ratio", "_schedule_phases", "_milestones")
NO_SETTINGS = ("self", "optimizer", "last_epoch")
# For each key of a group, how the params that set it are usually named.
PARAM_NAMES = {"lr": r"(^|[._-])lr$|learning.?rate", "weight_decay": r"(^|[._-])wd$|decay$", "momentum": r"momentum"}
CHECKED_STEPS = 2  # a schedule of the program's own may act only after the first


class _Seen:
    """What is known of one optimizer."""

    def __init__(self) -> None:
        self.built: list[Group] = []  # the values that each group was made with
        self.accounted_for: set[float] = set()  # the numbers that it has from the present params
        self.steps = 0


_optimizers: weakref.WeakKeyDictionary[object, _Seen] = weakref.WeakKeyDictionary()


def _seen(optimizer: object) -> _Seen:
    return _optimizers.setdefault(optimizer, _Seen())


def _is_after_exploit() -> bool:
    return bool(os.environ.get(VARIABLE))


def _settings(group: Group) -> Group:
    """Return a group's numbers, flags and tuples of numbers, such as its rate and its betas."""
    settings = {}
    for key, value in group.items():
        if key == "lr" or isinstance(value, float):
            settings[key] = None if value is None else float(value)
        elif key != "params" and isinstance(value, (int, tuple)):
            settings[key] = value  # type: ignore[assignment]
    return settings


def _scaled(value: float, new: float, old: float, key: str) -> float:
    """Return where a schedule would stand that began at `new`, given that it stands at `value` from `old`."""
    if value == old:
        return new
    if not old:
        raise RuntimeError(
            f"The scheduler has changed {key} from 0 to {new}, but the loaded optimizer's schedule cannot be scaled "
            f"from 0. Leave 0 out of that axis, or do not load the optimizer's state."
        )
    return value * new / old


def carry_over(group: Group, fresh: Group, built: Group, donor_built: Group) -> None:
    """Change a group that has just been loaded from the donor, so that it has the mutated values.

    Args:
        fresh: The group's settings just before the load.
        built, donor_built: The settings with which this optimizer and the donor's were built.
    """
    loaded = _settings(group)
    has_schedule = "initial_lr" in fresh
    for key, value in built.items():
        was_set_by_hand = not has_schedule and fresh.get(key) != value
        donor_value = donor_built.get(key, loaded.get(key))
        if was_set_by_hand:
            group[key] = fresh[key]
        elif value == donor_value or key not in loaded:
            continue
        elif key in SCALED_KEYS and value is not None and donor_value is not None:
            group[key] = _scaled(loaded[key], value, donor_value, key)
        elif loaded[key] == donor_value:
            group[key] = value
    if "initial_lr" not in loaded:
        return
    start = fresh.get("initial_lr")
    if start is None:  # the schedule is built after the load
        donor_start = loaded["initial_lr"]
        start = _scaled(donor_start, built["lr"], donor_built.get("lr") or donor_start, "lr")
    if start != loaded["initial_lr"]:
        group["lr"] = _scaled(loaded["lr"], start, loaded["initial_lr"], "lr")
    elif has_schedule:
        group["lr"] = loaded["lr"]
    group["initial_lr"] = start
    group.update({key: fresh[key] for key in SCHEDULE_KEYS if key in fresh})


def _require_new_values(optimizer: Any, *_: object) -> None:
    """Before an optimizer's first steps, raise RuntimeError if the program has brought back a value of the donor."""
    seen = _seen(optimizer)
    seen.steps += 1
    if seen.steps > CHECKED_STEPS or not _is_after_exploit():
        return
    changes = json.loads(os.environ[VARIABLE])
    new_values = {new for _, new in changes.values()}
    for name, (old, new) in changes.items():
        for key, pattern in PARAM_NAMES.items():
            values = {_settings(group).get(key) for group in optimizer.param_groups}
            is_suspect = old in values and new not in values and old not in seen.accounted_for | new_values
            if is_suspect and old and re.search(pattern, name, re.IGNORECASE):
                raise RuntimeError(
                    f"The scheduler has changed {name} from {old} to {new}, but the optimizer still has {key}={old}: "
                    "the program has restored that from its checkpoint. Build the optimizer from the params, and load "
                    f"only its state_dict, or set {key} in its param_groups after the load."
                )


def _wrap(owner: type, name: str, around: Callable[..., object]) -> None:
    """Replace a method by `around`, which is given the original first. Without SWEEP_MUTATION it is passed over."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        return around(original, *args, **kwargs) if VARIABLE in os.environ else original(*args, **kwargs)

    setattr(owner, name, wrapped)


def _add_group(original: Callable[..., object], optimizer: Any, *args: object, **kwargs: object) -> object:
    result = original(optimizer, *args, **kwargs)
    seen = _seen(optimizer)
    seen.built.append(_settings(optimizer.param_groups[-1]))
    return result


def _save_optimizer(original: Callable[..., Any], optimizer: Any, *args: object, **kwargs: object) -> object:
    state = original(optimizer, *args, **kwargs)
    for saved, built in zip(state.get("param_groups", ()), _seen(optimizer).built):  # noqa: B905  (Python 3.8)
        saved.update({BUILT_PREFIX + key: value for key, value in built.items()})
    return state


def _load_optimizer(original: Callable[..., object], optimizer: Any, *args: object, **kwargs: object) -> object:
    seen = _seen(optimizer)
    fresh_groups = [_settings(group) for group in optimizer.param_groups]
    result = original(optimizer, *args, **kwargs)
    for index, group in enumerate(optimizer.param_groups):
        stored_keys = [key for key in group if key.startswith(BUILT_PREFIX)]
        donor_built = {key[len(BUILT_PREFIX) :]: group.pop(key) for key in stored_keys}
        if _is_after_exploit() and index < len(seen.built) and not seen.steps:
            loaded = _settings(group)
            carry_over(group, fresh_groups[index], seen.built[index], donor_built)
            seen.accounted_for |= {value for key, value in _settings(group).items() if value != loaded.get(key)}
    return result


def _load_schedule(original: Callable[..., object], schedule: Any, *args: object, **kwargs: object) -> object:
    """Load how far the donor's schedule had come, and keep the settings that this one was built with."""
    names = {*inspect.signature(type(schedule).__init__).parameters, *DERIVED_SETTINGS}.difference(NO_SETTINGS)
    settings = {name: value for name, value in vars(schedule).items() if name in names}
    result = original(schedule, *args, **kwargs)
    if _is_after_exploit():
        old_bases = getattr(schedule, "base_lrs", [])
        vars(schedule).update(settings)
        if old_bases and hasattr(schedule, "_last_lr"):
            rates = zip(schedule._last_lr, schedule.base_lrs, old_bases)  # noqa: B905  (Python 3.8)
            schedule._last_lr = [_scaled(rate, new, old, "lr") for rate, new, old in rates]
    return result


def tap_optimizers(module: ModuleType) -> None:
    """Tap the building, saving and loading of torch's optimizers, and the loading of its schedules."""
    optimizers = sys.modules["torch.optim.optimizer"]
    _wrap(optimizers.Optimizer, "add_param_group", _add_group)
    _wrap(optimizers.Optimizer, "state_dict", _save_optimizer)
    _wrap(optimizers.Optimizer, "load_state_dict", _load_optimizer)
    for member in list(vars(module).values()):
        is_schedule = isinstance(member, type) and member.__module__ == module.__name__
        if is_schedule and "load_state_dict" in vars(member):
            _wrap(member, "load_state_dict", _load_schedule)

    def before_step(optimizer: object, *_: object) -> None:
        if VARIABLE in os.environ:
            _require_new_values(optimizer)

    if hasattr(optimizers, "register_optimizer_step_pre_hook"):  # from torch 2
        optimizers.register_optimizer_step_pre_hook(before_step)
