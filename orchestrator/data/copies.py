"""Finds the copies among rows, so that no row is both trained on and scored. A row needs only one number for that."""

from collections.abc import Iterable

import numpy
import xxhash

from orchestrator.core.errors import TrialError

DIGEST_TYPE = "Q"  # for an `array.array` of digests


def text_digest(texts: Iterable[str], continuing: int = 0) -> int:
    """Return a 64-bit digest of a row's texts, in which letter case and the amount of white space do not count.

    `continuing` is the digest of what comes before these texts, such as a conversation's earlier turns.
    """
    joined = "\0".join(" ".join(text.casefold().split()) for text in texts)
    return xxhash.xxh3_64_intdigest(joined.encode(errors="surrogatepass"), seed=continuing)


def first_copies(digests: numpy.ndarray) -> numpy.ndarray:
    """Return for each row the index of the first row with the same digest, which is its own if it is the first."""
    _, first_rows, groups = numpy.unique(digests, return_index=True, return_inverse=True)
    return first_rows[groups]


def describe_overlap(overlapping: int, total: int, table_name: str) -> list[str]:
    """Return the warning about validation rows that also occur in training, in a list that is empty if none does.

    Raises TrialError if all of them do.
    """
    if not overlapping:
        return []
    finding = f"{overlapping:,} of {total:,} rows for validation, from {table_name}, also occur in the training data"
    if overlapping == total:
        raise TrialError(
            f"{finding}, so none is left to score. Give data.validation other rows, "
            "or leave it out to have some of the training rows held out."
        )
    return [f"{finding}. They are left out of the score."]


def describe_test_sample(scored: int, total: int, noun: str) -> str:
    """Return what a test score is of, such as "1,980 of 2,000 rows". `noun` is a plural that ends in s."""
    count = f"{total:,}" if scored == total else f"{scored:,} of {total:,}"
    return f"{count} {noun.removesuffix('s') if total == 1 else noun}"


def describe_test_overlap(overlapping: int, total: int, table_name: str) -> list[str]:
    """Return the warning about test rows that also occur in training or validation, as `describe_overlap` does."""
    if not overlapping:
        return []
    finding = (
        f"{overlapping:,} of {total:,} rows for the test, from {table_name}, "
        "also occur in the training or the validation data"
    )
    if overlapping == total:
        raise TrialError(f"{finding}, so none is left to score. Give data.test other rows.")
    return [f"{finding}. They are left out of the score."]
