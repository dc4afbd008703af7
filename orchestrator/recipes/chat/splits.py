"""Chooses the training and the validation examples, without ever dividing a conversation tree."""

import dataclasses
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.conversations import Reading, Turn
from orchestrator.recipes.chat.sections import Data

NAMES = ("train", "validation")
KEYS = {"system", "prompt", "prompt_separator", "answer", "messages", "id", "parent_id", "leaves_only"}
KEYS |= {"validation_fraction", "sample", "sample_splits", "split_seed", "train_on_validation"}  # all that shape them
FEWEST_UNCHAINED = 10
Tree = dict[int, Turn]  # by their places in the reading


@dataclass
class Split:
    columns: list[str]
    turns: list[Turn] = field(default_factory=list)
    examples: list[int] = field(default_factory=list)  # the turn with which each one ends

    def chain(self, example: int) -> list[Turn]:
        """The example's turns, from its root."""
        chain = [self.turns[self.examples[example]]]
        while (parent := chain[-1].parent) is not None:
            chain.append(self.turns[parent])
        return chain[::-1]

    def add(self, trees: list[Tree], leaves_only: bool) -> None:
        """Trees of one reading. Their rows keep its order."""
        turns = {at: turn for tree in trees for at, turn in tree.items()}
        places = {at: place for place, at in enumerate(sorted(turns), start=len(self.turns))}
        parents = {turn.parent for turn in turns.values()}
        for at, place in places.items():
            turn = turns[at]
            self.turns.append(dataclasses.replace(turn, parent=None if turn.parent is None else places[turn.parent]))
            if turn.cells is not None and not (leaves_only and at in parents):
                self.examples.append(place)


def _trees(turns: list[Turn]) -> list[Tree]:
    trees: dict[int, Tree] = {}
    for at, turn in enumerate(turns):
        root = at
        while (parent := turns[root].parent) is not None:
            root = parent
        trees.setdefault(root, {})[at] = turn
    return list(trees.values())


def _shuffled(trees: list[Tree], seed: int) -> list[Tree]:
    generator = random.Random(seed)
    return sorted(trees, key=lambda _: generator.random())  # of its methods, only `random` is fixed across versions


def split(readings: Mapping[str, Reading], data: Data) -> dict[str, Split]:
    trees = {name: _shuffled(_trees(reading.turns), data.split_seed) for name, reading in readings.items()}
    if "validation" not in trees:
        whole = trees["train"]
        held = max(math.ceil(round(len(whole) * data.validation_fraction, 6)), 1)
        trees = {"train": whole[held:], "validation": whole[:held]}
        if not trees["train"] and not data.train_on_validation:
            raise TrialError(
                f"data.validation_fraction leaves none of the {len(whole)} conversations of {readings['train'].name} "
                "to train on. Lower it, or name data.validation."
            )
    for name in set[str](data.sample_splits):
        fewest = 1 if data.parent_id else FEWEST_UNCHAINED
        trees[name] = trees[name][: max(round(len(trees[name]) * data.sample), fewest)]
    parts = {name: Split(readings.get(name, readings["train"]).columns) for name in NAMES}
    for name, part in parts.items():
        part.add(trees[name], data.leaves_only)
    if data.train_on_validation:
        parts["train"].add(trees["validation"], data.leaves_only)
    return parts
