"""Defines the keys under `model` for the recipes that start from a pretrained model."""

from orchestrator.core import paths
from orchestrator.core.config import Section, Text, key


class PretrainedModel(Section):
    """The keys that name a pretrained model."""

    name: Text = key(..., "A hub name or a folder.")
    revision: Text = key("main", "A branch, tag or commit. It is pinned at a sweep's first run.")
    trust_remote_code: bool = key(False, "Let the repository run its own code.")
    pretrained: bool = key(True, "False builds random weights from the model's config.")


def is_hub_name(name: str | None) -> bool:
    """Tell whether a name has the form of a repository on the Hugging Face hub."""
    return bool(name and paths.HUB_NAME.fullmatch(name))
