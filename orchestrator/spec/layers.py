"""Prepares one layer of a spec, which is a file or an override, for being laid over the layers before it."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, is_within, parent_keys
from orchestrator.spec import forms
from orchestrator.spec.axes import Setting, Space, Variants
from orchestrator.spec.nodes import Node

# What a section that is given as a text sets.
SHORTHANDS = {"scheduler": "scheduler.name", "arguments": "arguments.style", "seeds": "seeds.count"}


class LayerFlattener:
    """Turns a layer's nested keys into dotted ones.

    Args:
        problems: The list to which it adds each mistake.
        broken: The set to which it adds each key that has a mistake.
        needed: The names of the sweeps that `near` and `top` may name.
    """

    def __init__(self, problems: list[Problem], broken: set[str], needed: Collection[str]) -> None:
        self._problems = problems
        self._broken = broken
        self._needed = needed

    def flatten(self, entries: Mapping[str, Node]) -> dict[str, Setting]:
        """Return the values by dotted key, and note each key that is given twice, or as both a value and a section."""
        layer: dict[str, Setting] = {}
        for name, node in entries.items():
            for key, setting in self._leaves(name, node):
                if key in layer:
                    message = f"{key} is given twice, here and on line {layer[key].origin.line}. Keep one."
                    self._problems.append(setting.origin.problem(message))
                layer[key] = setting
        for key, setting in layer.items():
            for parent in parent_keys(key):
                if parent in layer and layer[parent].value not in (None, {}):
                    line = layer[parent].origin.line
                    message = f"{parent} is given twice, as a section here and a value on line {line}."
                    self._problems.append(setting.origin.problem(message))
        return layer

    def _leaves(self, key: str, node: Node) -> Iterator[tuple[str, Setting]]:
        """Yield each value at or beneath a key, with its dotted key. A key with a mistake yields nothing."""
        try:
            forms.check_key(key, node.origin)
            self._refuse_axis(key, node)
        except SpecError as error:
            self._problems += error.problems
            self._broken.add(key)
            return
        # A sampler's argument may map the dotted keys of axes, which must not be nested.
        is_section = isinstance(node.value, dict) and node.value and not key.startswith("search.sampler.args.")
        if is_section:
            for name, child in node.value.items():
                yield from self._leaves(f"{key}.{name}", child)
        elif isinstance(node.value, str):
            yield SHORTHANDS.get(key, key), Setting(node.value, node.origin)
        else:
            yield key, Setting(node.data(), node.origin)

    def _refuse_axis(self, key: str, node: Node) -> None:
        """Raise SpecError if a key outside `space` holds an axis. A param may have any name, even that of a form."""
        if key == "params" or not isinstance(node.value, dict):
            return
        if forms.looks_like_axis(node.value) or forms.borrowed_form(node.value, self._needed):
            raise SpecError(f"{key} holds an axis, which works only under `space`. Move it there.", node.origin)


class AxisPinner:
    """Drops the inherited axes that a layer pins, which means that it sets their key to one value.

    A label is the key of an axis of variants. Pinning it to a variant's name keeps only that variant.

    Attributes:
        labels: The keys among `pins`, the layer's values by dotted key, that have turned out to be labels.
    """

    def __init__(self, pins: Mapping[str, Setting], problems: list[Problem]) -> None:
        self._pins = pins
        self._problems = problems
        self.labels: set[str] = set()

    def pin(self, space: Space) -> Space:
        """Return the space without the axes that the layer sets, whether by their own key or by a section above it.

        The axes inside variants are treated the same way. Mistakes are added to `problems`.
        """
        remaining: Space = {}
        for key, axis in space.items():
            if isinstance(axis, Variants):
                variants = self._pick_variant(key, axis) if key in self._pins else axis
                if variants:
                    spaces = {name: self.pin(variant) for name, variant in variants.spaces.items()}
                    remaining[key] = dataclasses.replace(variants, spaces=spaces)
            elif self._pins.keys().isdisjoint([key, *parent_keys(key)]):
                remaining[key] = axis
                self._refuse_pins_inside(key)
        return remaining

    def _pick_variant(self, label: str, axis: Variants) -> Variants | None:
        """Return the axis with only the variant that its label is set to, or None if the label is set to null.

        If the value names no variant, a mistake is noted and the axis is returned whole.
        """
        self.labels.add(label)
        pin = self._pins[label]
        if pin.value is None:
            return None
        name = as_text(pin.value)
        if not isinstance(name, str) or name not in axis.spaces:
            self._problems.append(pin.origin.problem(f"{label} must name a variant: {', '.join(axis.spaces)}."))
            return axis
        return Variants(spaces={name: axis.spaces[name]}, searched=False, weights=None, origin=axis.origin)

    def _refuse_pins_inside(self, axis_key: str) -> None:
        """Note a mistake for each key that the layer sets beneath an axis's key, such as `a.b` beneath the axis `a`."""
        for key, pin in self._pins.items():
            if is_within(key, axis_key):
                message = f"{key} lies inside the axis space.{axis_key}. Set {axis_key} whole."
                self._problems.append(pin.origin.problem(message))
