"""The keys under `optimizer`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from orchestrator.core.config import FreeMap, Section, Text, Texts, key
from orchestrator.core.findings import Finding, Level
from orchestrator.training.durations import Duration

Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Literal["adamw", "adam", "adamw8bit", "muon", "sgd", "rmsprop", "adadelta"]


class ParamGroup(Section):
    match: Texts = key(..., "Substrings of parameter names.", min_length=1)
    lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None


class Optimizer(Section):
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
        """Its name, or that of its class after a colon. The path would differ between machines."""
        return f":{self.target.rpartition(':')[2]}" if self.target else self.name

    @property
    def moments(self) -> float:
        """The size of its state, as a multiple of the parameters' in 32 bits. That of a class is taken as Adam's."""
        momentum = float(self.momentum > 0)
        return {"sgd": momentum, "rmsprop": 1 + momentum, "adamw8bit": 0.5, "muon": 1.0}.get(self.algorithm, 2.0)

    def inactive(self) -> Iterator[str]:
        name = self.algorithm
        unused = {
            "name": bool(self.target),
            "args": not self.target and name != "muon",
            "betas": name not in ("adamw", "adam", "adamw8bit", "muon"),
            "eps": name == "sgd" or bool(self.target),
            "momentum": name not in ("sgd", "rmsprop", "muon"),
            "nesterov": name != "sgd",
            "alpha": name != "rmsprop",
            "min_lr_ratio": self.schedule == "constant",
            "decay": self.schedule == "constant",
            "decay_shape": self.schedule != "wsd",
        }
        return (f"optimizer.{name}" for name, idle in unused.items() if idle)

    def check(self) -> Iterator[Finding]:
        if self.algorithm == "sgd" and self.nesterov and not self.momentum:
            yield Finding("optimizer.nesterov", "optimizer.nesterov needs optimizer.momentum above zero.")
        if self.algorithm == "muon" and "momentum" in self.model_fields_set and not self.momentum:
            text = "Under muon, an optimizer.momentum of 0 stands for 0.95. For none, write optimizer.args.momentum: 0."
            yield Finding("optimizer.momentum", text, Level.WARNING)
        if self.target and self.name != "adamw":
            yield Finding("optimizer.name", f"optimizer.class takes the place of {self.name}.", Level.WARNING)
        if self.target == "torch.optim:Muon":
            yield Finding("optimizer.class", "torch's Muon takes only matrices. Write `optimizer.name: muon`.")
        if self.args and "optimizer.args" in self.inactive():
            yield Finding("optimizer.args", f"optimizer.args has no effect on {self.name}.", Level.WARNING)
        for name in sorted({"lr", "weight_decay"} & self.args.keys()):
            yield Finding(f"optimizer.args.{name}", f"optimizer.args.{name} would be overruled. Set optimizer.{name}.")
        for name in sorted({"betas", "eps", "momentum", "nesterov", "alpha"} & self.model_fields_set):
            if self.target and name not in self.args:
                text = f"optimizer.{name} does not reach optimizer.class. Write optimizer.args.{name}."
                yield Finding(f"optimizer.{name}", text, Level.WARNING)
