"""Describes how a recipe's exported weights make predictions, so that a tracker can offer them as a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Output = Literal["text", "texts", "number"]


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """All that a model needs beside its weights.

    Attributes:
        loader: A Python file that is copied into the model, and so imports nothing of ours. It defines MLflow's
            `_load_pyfunc(weights_folder, settings)`, which returns an object with `predict(table, params)`.
        settings: What that function is given. They are published with the model, so they hold no path and no secret.
        packages: The distributions that the loader needs.
        texts_per_row: The number of texts that one prediction is made from.
        output: What one prediction is.
        params: The options of `predict`, with their defaults.
    """

    loader: Path
    settings: Mapping[str, str | int | bool | list[str]]
    packages: tuple[str, ...] = ("torch", "transformers")
    texts_per_row: int = 1
    output: Output = "text"
    params: Mapping[str, str | int | float | bool] = field(default_factory=dict)
