"""A merged spec as plain data and as YAML, for the ledger, MLflow and exports."""

import json
from typing import Any

import yaml

from orchestrator.core.values import nest, parse_scalar, to_plain
from orchestrator.spec.axes import Axis, Choice, Grid, Interval, Normal, Space, Variants
from orchestrator.spec.merging import Document


def form(axis: Axis) -> Any:
    """An axis as a spec would write it."""
    if isinstance(axis, Grid):
        return [to_plain(option.value) for option in axis.options]
    if isinstance(axis, Choice):
        written = {"choice": [to_plain(option.value) for option in axis.options], "weights": axis.weights}
    elif isinstance(axis, Variants):
        variants: Any = {name: forms(space) for name, space in axis.spaces.items()}
        written = {"choice" if axis.searched else "grid": variants, "weights": axis.weights}
    elif isinstance(axis, Interval):
        step: Any = None if "int" in axis.form and axis.step == 1 else axis.step
        written = {axis.form: [axis.low, axis.high], "step": step}
    else:
        assert isinstance(axis, Normal)
        written = {axis.form: [axis.mean, axis.deviation], "step": axis.step}  # type: ignore[dict-item]
    return {key: value for key, value in written.items() if value is not None}


def forms(space: Space) -> dict[str, Any]:
    return {key: form(axis) for key, axis in space.items()}


def merged(document: Document) -> dict[str, Any]:
    """With `extends` and the overrides applied. References stay as written, so no secret is in it.

    `notify` is left out, since a webhook's address is one.
    """
    tree = nest({key: to_plain(setting.value) for key, setting in document.settings.items() if key != "notify"})
    tree |= {"space": forms(document.space)} if document.space else {}
    return tree | ({"where": [condition.value for condition in document.where]} if document.where else {})


class _Representer(yaml.representer.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        """PyYAML would leave the text 1e-5 unquoted, which YAML 1.2 reads as a number."""
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if type(parse_scalar(text)) is str else "'")


_Representer.add_representer(str, _Representer.text)


def to_yaml(data: Any, flow: bool | None = None) -> str:
    data = to_plain(data)
    # libyaml is several times faster, but escapes an emoji.
    fast = yaml.__with_libyaml__ and json.dumps(data, ensure_ascii=False, default=str).isascii()
    node = _Representer(default_flow_style=flow, sort_keys=False).represent_data(data)  # type: ignore[arg-type]
    return str(
        yaml.serialize(node, Dumper=yaml.CSafeDumper if fast else yaml.SafeDumper, allow_unicode=True, width=110)
    )
