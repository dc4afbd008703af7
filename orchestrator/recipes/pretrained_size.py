"""Tells roughly how many parameters a pretrained model has, alike on every machine and without loading anything.

A local folder counts in a trial's id by its content, so its config may be read. For a model on the hub only the name is
used, since its config can be read on one machine and not on another.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

WEIGHTS_PER_SQUARED_WIDTH = 12  # in one block of a transformer
USUAL_VOCABULARY = 30_000
UNITS = {"m": 1e6, "b": 1e9}

_COUNT_IN_NAME = re.compile(r"(?<![a-wyz\d.])(?P<number>\d+(?:\.\d+)?)(?P<unit>[mb])(?![a-z\d])")  # 135m, 1.5b or 8x7b
_SHAPE_IN_NAME = re.compile(r"l-?(?P<depth>\d+)[-_]h-?(?P<width>\d+)")  # as in bert_uncased_L-2_H-128_A-2


def rough_parameters(model: str, by_word: Mapping[str, float], otherwise: float) -> float:
    """Return about how many parameters a model has, given its hub name or the absolute path of its folder.

    Args:
        by_word: The sizes that words in a name stand for, such as `large`.
        otherwise: The size of a model that tells nothing of it.
    """
    path = Path(model)
    from_config = _parameters_in_config(path / "config.json") if path.is_absolute() else None
    if from_config:
        return from_config
    name = path.name.lower()
    shape = _SHAPE_IN_NAME.search(name)
    if shape:
        return _transformer_parameters(int(shape["depth"]), int(shape["width"]), USUAL_VOCABULARY) or otherwise
    count = _COUNT_IN_NAME.search(name)
    if count:
        return float(count["number"]) * UNITS[count["unit"]] or otherwise
    return next((by_word[word] for word in re.findall("[a-z]+", name) if word in by_word), otherwise)


def _parameters_in_config(file: Path) -> int | None:
    """Return the size that a model's config gives, or None if it gives none. Loading reports a broken folder."""
    try:
        config = json.loads(file.read_bytes())
        config = config.get("text_config") or config
        depth = config.get("num_hidden_layers") or config.get("n_layer") or config["n_layers"]
        width = config.get("hidden_size") or config.get("n_embd") or config.get("dim") or config["d_model"]
        return _transformer_parameters(int(depth), int(width), int(config["vocab_size"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _transformer_parameters(depth: int, width: int, vocabulary: int) -> int:
    return WEIGHTS_PER_SQUARED_WIDTH * depth * width**2 + vocabulary * width
