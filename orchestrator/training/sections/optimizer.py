"""Defines the keys under `optimizer`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from orchestrator.core.config import FreeMap, Section, Text, Texts, key
from orchestrator.core.findings import Finding, Level
from orchestrator.training.durations import Duration

Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Literal["adamw", "adam", "adamw8bit", "muon", "sgd", "rmsprop", "adadelta"]

DEFAULT_COOLDOWN = "20%"  # the length of the decay under `wsd`


class ParamGroup(Section):
    """The settings of the parameters whose names match."""

    match: Texts = key(..., "Substrings of parameter names.", min_length=1)
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class Optimizer(Section):
    """The keys of the optimizer and of its learning-rate schedule."""

    name: Name = key("adamw", "The algorithm. `muon` takes the blocks' matrices, and leaves the rest to AdamW.")
    target: Text | None = key(
        None, "Any torch optimizer in place of `name`: `package.module.Class` or `file.py:Class`.", alias="class"
    )
    args: FreeMap = key({}, "Further keyword arguments for `class`, or for `torch.optim.Muon`.")
    lr: NonNegativeFloat = key(5e-5, "The peak learning rate.")
    weight_decay: NonNegativeFloat = key(0.0, "Applies only to parameters with two or more dimensions.")
    betas: tuple[Beta, Beta] = key((0.9, 0.999), "Adam's decay rates.")
    eps: PositiveFloat = key(1e-8, "Added to the denominator.")
    momentum: NonNegativeFloat = key(0.0, "For `sgd`, `rmsprop` and `muon`, which takes 0.95 by default.")
    nesterov: bool = key(False, "For `sgd`.")
    alpha: Beta = key(0.99, "For `rmsprop`.")
    groups: list[ParamGroup] = key(
        [], "A list of `{match, lr, weight_decay}`. The first that matches a parameter wins."
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = key(
        "linear", "The shape after the warmup. `wsd` stays flat, and cools down at the end."
    )
    min_lr_ratio: float = key(0.0, "The schedule's floor, as a share of `lr`.", ge=0, le=1)
    warmup: Duration = key("0 steps", "The rate rises linearly for this long.")
    decay: Duration | None = key(
        None, "The length of the decay. By default the rest of the run, or under `wsd` its last 20%."
    )
    decay_shape: Literal["linear", "sqrt", "cosine"] = key("linear", "The shape of the cooldown under `wsd`.")

    @property
    def algorithm(self) -> str:
        """The optimizer's name, such as `adamw`, or `:ClassName` for a class that the user gives.

        The path of such a class is left out, because it differs between machines.
        """
        if not self.target:
            return self.name
        class_name = self.target.rpartition(":")[2]
        return f":{class_name}"

    @property
    def moments(self) -> float:
        """The size of the optimizer's state, as a multiple of the size of the parameters in 32 bits."""
        momentum_buffers = 1.0 if self.momentum > 0 else 0.0
        sizes = {"sgd": momentum_buffers, "rmsprop": 1 + momentum_buffers, "adamw8bit": 0.5, "muon": 1.0}
        return sizes.get(self.algorithm, 2.0)  # a user's class is taken to keep as much as Adam

    def inactive(self) -> Iterator[str]:
        """Yield the dotted keys that the chosen algorithm and schedule do not use."""
        algorithm = self.algorithm
        is_used = {
            "name": not self.target,
            "args": bool(self.target) or algorithm == "muon",
            "betas": algorithm in ("adamw", "adam", "adamw8bit", "muon"),
            "eps": not self.target and algorithm != "sgd",
            "momentum": algorithm in ("sgd", "rmsprop", "muon"),
            "nesterov": algorithm == "sgd",
            "alpha": algorithm == "rmsprop",
            "min_lr_ratio": self.schedule != "constant",
            "decay": self.schedule != "constant",
            "decay_shape": self.schedule == "wsd",
        }
        return (f"optimizer.{name}" for name, used in is_used.items() if not used)

    def check(self) -> Iterator[Finding]:
        """Yield a finding for each key that contradicts another, or that would silently have no effect."""
        if self.algorithm == "sgd" and self.nesterov and not self.momentum:
            yield Finding(key="optimizer.nesterov", message="optimizer.nesterov needs optimizer.momentum above zero.")
        if self.algorithm == "muon" and "momentum" in self.model_fields_set and not self.momentum:
            yield Finding(
                key="optimizer.momentum",
                message="Under muon, an optimizer.momentum of 0 stands for 0.95. "
                "For none, write optimizer.args.momentum: 0.",
                level=Level.WARNING,
            )
        if self.target and self.name != "adamw":
            yield Finding(
                key="optimizer.name", message=f"optimizer.class takes the place of {self.name}.", level=Level.WARNING
            )
        if self.target == "torch.optim:Muon":
            yield Finding(
                key="optimizer.class", message="torch's Muon takes only matrices. Write `optimizer.name: muon`."
            )
        yield from self._check_args()

    def _check_args(self) -> Iterator[Finding]:
        """Yield a finding for each setting that is under `args` and should not be, or the other way round."""
        if self.args and "optimizer.args" in self.inactive():
            yield Finding(
                key="optimizer.args", message=f"optimizer.args has no effect on {self.name}.", level=Level.WARNING
            )
        for name in sorted({"lr", "weight_decay"} & self.args.keys()):
            yield Finding(
                key=f"optimizer.args.{name}",
                message=f"optimizer.args.{name} would be overruled. Set optimizer.{name}.",
            )
        for name in sorted({"betas", "eps", "momentum", "nesterov", "alpha"} & self.model_fields_set):
            if self.target and name not in self.args:
                yield Finding(
                    key=f"optimizer.{name}",
                    message=f"optimizer.{name} does not reach optimizer.class. Write optimizer.args.{name}.",
                    level=Level.WARNING,
                )
