"""Writes a merged spec as plain data and as YAML, for the ledger, MLflow and exports."""

import json
from typing import Any

import yaml

from orchestrator.core.values import nest, parse_scalar, to_plain
from orchestrator.spec import written_secrets
from orchestrator.spec.axes import Axis, Choice, Grid, Interval, Normal, RecommendedSearch, Space, Variants
from orchestrator.spec.document import Document

LINE_WIDTH = 110


def form(axis: Axis) -> list[Any] | dict[str, Any]:
    """Return an axis as a spec would write it."""
    if isinstance(axis, Grid):
        return [to_plain(option.value) for option in axis.options]
    if isinstance(axis, RecommendedSearch):
        return {"search": "recommended"}
    written: dict[str, Any]
    if isinstance(axis, Choice):
        written = {"choice": [to_plain(option.value) for option in axis.options], "weights": axis.weights}
    elif isinstance(axis, Variants):
        variants = {name: forms(space) for name, space in axis.spaces.items()}
        written = {"choice" if axis.searched else "grid": variants, "weights": axis.weights}
    elif isinstance(axis, Interval):
        written = {axis.form: [axis.low, axis.high], "step": None if axis.has_implied_step else axis.step}
    else:
        assert isinstance(axis, Normal)
        written = {axis.form: [axis.mean, axis.deviation], "step": axis.step}
    return {key: value for key, value in written.items() if value is not None}


def forms(space: Space) -> dict[str, Any]:
    """Return a space as a spec would write it."""
    return {key: form(axis) for key, axis in space.items()}


def merged(document: Document) -> dict[str, Any]:
    """Return the spec as nested data, with `extends` and the overrides applied, and without any secret.

    So references stay as they are written, and `notify` is left out, since a webhook's address is a secret.
    """
    tree = nest({key: to_plain(setting.value) for key, setting in document.settings.items() if key != "notify"})
    if document.space:
        tree["space"] = forms(document.space)
    if document.where:
        tree["where"] = [condition.value for condition in document.where]
    return {key: written_secrets.hide(key, value, document.redact) for key, value in tree.items()}


class _Representer(yaml.representer.SafeRepresenter):
    """Represents data without anchors, and so that YAML 1.2 reads every text back as text."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        """Quote a text that YAML 1.2 would read as another type. PyYAML itself would leave 1e-5 unquoted."""
        reads_as_text = type(parse_scalar(text)) is str
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if reads_as_text else "'")


_Representer.add_representer(str, _Representer.represent_text)


def to_yaml(data: object, flow: bool | None = None) -> str:
    """Return data as YAML.

    With `flow` True all lists and mappings are written in brackets, with False none, and with None only the innermost.
    """
    data = to_plain(data)
    # libyaml is several times faster, but escapes an emoji.
    use_libyaml = yaml.__with_libyaml__ and json.dumps(data, ensure_ascii=False, default=str).isascii()
    dumper = yaml.CSafeDumper if use_libyaml else yaml.SafeDumper
    node = _Representer(default_flow_style=flow, sort_keys=False).represent_data(data)  # type: ignore[arg-type]
    return str(yaml.serialize(node, Dumper=dumper, allow_unicode=True, width=LINE_WIDTH))
