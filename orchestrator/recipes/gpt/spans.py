"""Says which stretches of the token files are trained on, and which are scored."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy

from orchestrator.recipes.gpt.token_files import TokenFile


class Span(NamedTuple):
    """A stretch of the tokens of one split's file."""

    split: str
    start: int
    stop: int


class Division(NamedTuple):
    """The stretches for training, and those for scoring."""

    trained: list[Span]
    scored: list[Span]


def whole_files(files: Mapping[str, TokenFile]) -> list[Span]:
    """Return a span with all the tokens of each file."""
    return [Span(split=split, start=0, stop=len(file.open())) for split, file in files.items()]


def tokens_of(spans: list[Span], files: Mapping[str, TokenFile]) -> list[numpy.ndarray]:
    """Return each span's tokens, mapped into memory."""
    return [files[span.split].open()[span.start : span.stop] for span in spans]


def hold_out_validation(whole: list[Span], validation_fraction: float) -> Division:
    """Score the validation file or, where there is only a training file, the tokens at its end."""
    train, *validation = whole
    if validation:
        return Division(trained=[train], scored=validation)
    cut = train.stop - round(train.stop * validation_fraction)
    return Division(trained=[train._replace(stop=cut)], scored=[train._replace(start=cut)])
