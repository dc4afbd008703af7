"""Draws the points among which a model then chooses."""

import random
from collections.abc import Sequence

from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

STEP_SIZES = (0.05, 0.15, 0.3)  # standard deviations of a move, as shares of an axis
REDRAW_CHOICE_PROBABILITY = 0.3


def propose_points(cell: Cell, leaders: Sequence[Point], generator: random.Random, count: int) -> list[Point]:
    """Return so many points of the cell: every other one near a leader, if there are any, and the rest at random."""
    pick_at_random = at_random(generator)
    points = []
    for index in range(count):
        if leaders and index % 2 == 1:
            points.append(_point_near(generator.choice(leaders), cell, generator))
        else:
            points.append(cell.draw(pick_at_random))
    return points


def _point_near(leader: Point, cell: Cell, generator: random.Random) -> Point:
    """Return the leader with noise on each number, and with some of its choices drawn again."""
    pick_at_random = at_random(generator)
    step_size = generator.choice(STEP_SIZES)

    def pick(name: str, axis: Searched) -> object:
        if name not in leader:
            return pick_at_random(name, axis)
        if isinstance(axis, Choice):
            is_redrawn = generator.random() < REDRAW_CHOICE_PROBABILITY
            return pick_at_random(name, axis) if is_redrawn else leader[name]
        position = (axis.position(leader[name]) or 0) + generator.gauss(0, step_size)
        return axis.value(_reflect_into_unit_interval(position))

    return cell.draw(pick)


def _reflect_into_unit_interval(position: float) -> float:
    """Mirror a position at 0 and 1 until it lies between them. Clipping would pile points up on the bounds."""
    folded = abs(position) % 2
    return min(folded, 2 - folded)
