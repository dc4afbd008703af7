"""Notices that a program goes back to its best state before it saves, so that its weights are not its last ones.

A torch program does so with a state that it has kept in memory, and a boosting library by early stopping.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from . import listener


class Observed:
    """What the taps have seen of the running program.

    Attributes:
        is_back_at_best: What it saves now is the best state of its training, and need not be the last.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget everything, for the next trial."""
        self.is_back_at_best = False
        self.has_stepped = False
        self.states_taken = 0  # by `state_dict` or by a copy of a module. The first step sets this back to 0
        self.has_stepped_since = False  # since it last took its state
        self.copied_modules: weakref.WeakSet[object] = weakref.WeakSet()

    @property
    def holds_earlier_state(self) -> bool:
        """Whether the program has taken its state in mid-training, and has trained on since it last did."""
        return self.states_taken > 0 and self.has_stepped_since

    def set_back_at_best(self, is_back: bool) -> None:
        """Note whether the program holds its best state, and tell the worker of a change."""
        if is_back != self.is_back_at_best:
            self.is_back_at_best = is_back
            if listener.send:
                listener.send({"kind": "best state", "held": is_back})

    def note_state_taken(self) -> None:
        """Note that the program has taken the present state of a module."""
        self.states_taken += 1
        self.has_stepped_since = False

    def note_step(self, *_: object) -> None:
        """Note that an optimizer has changed the weights."""
        if not self.has_stepped:
            self.states_taken = 0
        self.has_stepped = True
        self.has_stepped_since = True
        self.set_back_at_best(False)


observed = Observed()


def _call_before(owner: object, name: str, observe: Callable[..., object]) -> None:
    """Have `observe` called with the arguments of each call to a function. This is cheaper than `watch`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: object, **kwargs: object) -> object:
        try:
            observe(*args, **kwargs)
        except Exception as error:  # a version that we do not know must still train
            print(f"The sweep cannot read a call to {name}: {error!r}", file=sys.stderr)
        return original(*args, **kwargs)

    setattr(owner, name, watched)


def _shares_memory(module: Any, state: Mapping[str, Any]) -> bool:
    """Tell whether a state is only a view of a module's parameters, as it is if the program has not copied it."""
    for name, parameter in module.named_parameters():
        tensor = state.get(name)
        is_plain = type(tensor).__name__ == "Tensor"
        return is_plain and state[name].data_ptr() == parameter.data_ptr()
    return False


def _modules_in(value: object) -> list[object]:
    """Return the torch modules that a value is, or holds at its top."""
    items = list(value.values()) if isinstance(value, dict) else [value]
    return [item for item in items if hasattr(item, "named_parameters")]


def tap_torch(module: ModuleType) -> None:
    """Follow when a program takes a module's state, trains on, and then loads or saves the state that it took."""
    torch = sys.modules["torch"]
    module_class = sys.modules["torch.nn.modules.module"].Module

    def on_state_dict(*_: object, prefix: str = "", **__: object) -> None:
        if not prefix:  # it is not a call for one of a module's parts
            observed.note_state_taken()

    def on_copy(copy: object, *_: object) -> None:
        if observed.has_stepped and type(copy).__hash__ is object.__hash__:  # an average is copied before training
            observed.note_state_taken()
            observed.copied_modules.add(copy)

    def on_load(target: Any, state_dict: Mapping[str, Any], *_: object, **__: object) -> None:
        # A program without an optimizer shows by taking its state repeatedly that it keeps the best one.
        is_earlier_state = observed.holds_earlier_state if observed.has_stepped else observed.states_taken > 1
        if is_earlier_state and not _shares_memory(target, state_dict):
            observed.set_back_at_best(True)

    def on_save(obj: object, *_: object, **__: object) -> None:
        modules = _modules_in(obj)
        is_copy = all(saved in observed.copied_modules for saved in modules) if modules else isinstance(obj, dict)
        if observed.holds_earlier_state and is_copy:
            observed.set_back_at_best(True)

    _call_before(module_class, "state_dict", on_state_dict)
    _call_before(module_class, "__setstate__", on_copy)
    _call_before(module_class, "load_state_dict", on_load)
    # While torch is being imported, it already has the function under both names.
    for owner in (torch, sys.modules["torch.serialization"]):
        if hasattr(owner, "save"):
            _call_before(owner, "save", on_save)
    optimizers = sys.modules["torch.optim.optimizer"]
    if hasattr(optimizers, "register_optimizer_step_post_hook"):  # from torch 2
        optimizers.register_optimizer_step_post_hook(observed.note_step)


def _on_early_stopping(*_: object, **__: object) -> None:
    observed.set_back_at_best(True)


def tap_xgboost(module: ModuleType) -> None:
    """Notice early stopping, after which XGBoost's model names its best round."""
    _call_before(module.EarlyStopping, "before_training", _on_early_stopping)


def tap_lightgbm(module: ModuleType) -> None:
    """Notice early stopping, after which LightGBM saves the rounds up to its best."""
    _call_before(module._EarlyStoppingCallback, "_init", _on_early_stopping)


def tap_catboost(module: ModuleType) -> None:
    """Notice a validation set, with which CatBoost keeps the rounds up to its best unless it is told not to."""

    def on_train(model: object, pool: object, test_pools: object, params: Mapping[str, object], *_: object) -> None:
        observed.set_back_at_best(bool(test_pools) and params.get("use_best_model") is not False)

    _call_before(module._CatBoostBase, "_train", on_train)
