"""Runs the evaluators of `train.evaluators`, each at its own interval."""

import functools
from typing import TYPE_CHECKING, Any

from orchestrator.training.evaluators.choice import ChoiceEvaluator
from orchestrator.training.evaluators.lm import LanguageEvaluator

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer

KINDS: dict[str, Any] = {"lm": LanguageEvaluator, "choice": ChoiceEvaluator}


class Evaluators:
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.options = trainer.options.evaluators if trainer.options.eval_every != "never" else {}
        self.every = {name: trainer.scale.every(x.every) for name, x in self.options.items() if x.every}
        self.get = functools.cache(lambda name: KINDS[self.options[name].type](self.options[name], trainer.task))
        for name, options in self.options.items():
            if not options.lazy:  # so that a fault in its data costs no training
                self.get(name)

    def due(self, step: int) -> list[str]:
        return [name for name, every in self.every.items() if every and step % every == 0]

    def run(self, step: int, validating: bool, last: bool) -> dict[str, float]:
        names = [x for x in self.options if last or x in self.due(step) or (validating and x not in self.every)]
        return {f"eval/{x}/{key}": value for x in names for key, value in self.get(x).run(self.trainer).items()}
