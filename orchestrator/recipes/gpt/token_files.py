"""Opens and checks flat files of token ids, whether the user gave them or they were made from text."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data import streams
from orchestrator.recipes.gpt.config import TOKEN_FILE_SUFFIXES
from orchestrator.training.chunks import ChunkRunner
from orchestrator.training.splits import Source

TOKENS_PER_CHUNK = 2**24  # that are checked at once
# The files that `check_and_join` writes.
HIGHEST_ID_FILE = "highest"
JOINED_FILE = "joined.bin"
ENDS_FILE = "ends"
END_TYPE = "int64"


class TokenFile(NamedTuple):
    """A split's tokens on this machine, with what tells where its documents end."""

    path: Path
    vocabulary: int  # decides the type of the ids in a `.bin` file
    end_of_text: int | None
    ends_path: Path  # has the position after each document that may lack the end-of-text token, as END_TYPE

    def open(self) -> numpy.ndarray:
        """Map the tokens into memory."""
        return open_tokens(self.path, self.vocabulary)


def has_token_files(source: Source) -> bool:
    """Tell whether a split is given as token files and not as text. Raise TrialError if it mixes the two."""
    is_token_file = [streams.suffix(file) in TOKEN_FILE_SUFFIXES for file in source.files]
    if any(is_token_file) and not all(is_token_file):
        raise TrialError(f"{source.table().name}: a split holds either token files or text, not both.")
    return any(is_token_file)


def token_dtype(vocabulary: int) -> str:
    """Return the type of the ids in a `.bin` file, which is the smallest that holds the vocabulary."""
    return "uint16" if vocabulary <= 2**16 else "uint32"


def largest_vocabulary(files: Iterable[TokenFile]) -> int:
    """Return the vocabulary whose type holds the tokens of all these files."""
    return max(file.vocabulary for file in files)


def open_tokens(path: str | Path, vocabulary: int) -> numpy.ndarray:
    """Map a `.npy` or `.bin` file into memory as a flat array, or raise TrialError."""
    if streams.codec(str(path)):
        raise TrialError(f"{path} is compressed, but token files are mapped into memory. Unpack it.")
    dtype = token_dtype(vocabulary)
    try:
        if str(path).lower().endswith(".npy"):
            return numpy.load(path, mmap_mode="r").reshape(-1)
        if Path(path).stat().st_size == 0:  # an empty file cannot be mapped
            return numpy.zeros(0, "uint16")
        return numpy.memmap(path, dtype, "r")
    except ValueError as error:
        raise TrialError(f"{path} is not a file of {dtype} tokens: {error}.") from None


def check_and_join(files: list[str], vocabulary: int, _runner: ChunkRunner, folder: Path) -> None:
    """Check that a split's token files hold ids, and write the highest id and where each file ends into the folder.

    Several files are also joined into one there, since an example may span two of them.
    """
    highest_id = 0
    token_counts = []
    for path in files:
        token_count = len(open_tokens(path, vocabulary))
        token_counts.append(token_count)
        for start in range(0, token_count, TOKENS_PER_CHUNK):
            # The file is mapped anew for each chunk, so that its pages do not pile up in memory.
            chunk = open_tokens(path, vocabulary)[start : start + TOKENS_PER_CHUNK]
            is_integer = chunk.dtype.kind in "iu"
            if not is_integer or chunk.min() < 0:
                raise TrialError(f"{path} must hold whole numbers from 0 up.")
            highest_id = max(highest_id, int(chunk.max()))
            if len(files) > 1:
                with open(folder / JOINED_FILE, "ab") as joined:
                    chunk.astype(token_dtype(vocabulary)).tofile(joined)
    (folder / HIGHEST_ID_FILE).write_text(str(highest_id))
    numpy.cumsum(token_counts, dtype=END_TYPE).tofile(folder / ENDS_FILE)
