"""Gives the content by which a module, a file, a listing or a variable is recorded and later compared."""

import ast
import contextlib
import functools
import glob
import hashlib
import os
import re
from collections.abc import Mapping

from orchestrator.core.reads import ABSENT, NAME_SEPARATOR
from orchestrator.core.redaction import is_credential_name, without_password
from orchestrator.store.digests import DIGEST_LENGTH, Digests, machine_cache
from orchestrator.trial import audit
from orchestrator.trial.dependencies import relevance
from orchestrator.trial.dependencies.places import is_beneath
from orchestrator.trial.overlay import content_of, on_disk

BY_SIZE = "size:"  # begins the content of a file that is known only by its size and time, and was never hashed
PRESENT = "present"  # the content of a path that was only found to exist
DOTENV_NAME = re.compile(rb"\s*(?:export\s+)?(\w+)\s*=")
MIN_SOURCE_BYTES_TO_CACHE = 2000  # a shorter module is parsed as fast as its cached digest is found


def present_stamp(path: str) -> str:
    """Return a file's stamp as an auditor writes it, or an empty text if the path cannot be reached."""
    try:
        return audit.stamp_of(os.stat(path))
    except OSError:
        return ""


def short_stamp(stamp: str) -> str:
    """Return the form in which the ledger keeps a stamp."""
    return hashlib.blake2b(stamp.encode(), digest_size=8).hexdigest()


def change_time_in(stamp: str) -> int:
    """Return when a file with this stamp was last written or replaced, in nanoseconds."""
    return int(stamp.partition(":")[0])


def size_in(stamp: str) -> int:
    """Return the bytes that a file had under a stamp, which is 0 for the empty stamp."""
    return int(stamp.split(":")[2]) if stamp else 0


def size_and_time(stamp: str) -> str:
    """Return the content that stands for a file which is too costly to hash."""
    _, modified_ns, size, _ = stamp.split(":")
    return f"{BY_SIZE}{size}:{int(modified_ns) // 10**9}"


def file_content(path: str, digests: Digests) -> str:
    """Return the digest of a file, or raise OSError. In a dotenv file, the lines that set credentials are left out."""
    if not relevance.is_dotenv(path):
        return digests.of_file(path)
    lines = (on_disk(path) or b"").splitlines()
    kept_text = b"\n".join(line for line in lines if not _sets_a_credential(line)).decode(errors="replace")
    return content_of(without_password(kept_text).encode())


def _sets_a_credential(line: bytes) -> bool:
    assignment = DOTENV_NAME.match(line)
    return assignment is not None and is_credential_name(assignment[1].decode())


def variable_content(name: str, variables: Mapping[str, str]) -> str:
    """Return the digest of a variable's value without any password in it. The value itself is never stored.

    A name that ends in `*` stands for all relevant variables that begin in the same way.
    """
    if name.endswith("*"):
        names = [other for other in variables if other.startswith(name[:-1]) and relevance.is_relevant_variable(other)]
        value = "\0".join(f"{other}={variables[other]}" for other in sorted(names)) or None
    else:
        value = variables.get(name)
    return ABSENT if value is None else content_of(os.fsencode(without_password(value)))


def listing_content(folder: str, pattern: str, store: str) -> str:
    """Return the names that a glob finds in a folder, without hidden files, logs, bytecode and the store."""
    try:
        names = os.listdir(folder) if pattern == "*" else glob.glob(pattern, root_dir=folder, recursive=True)
    except OSError:
        names = []
    names = [name.rstrip("/") for name in names if not name.startswith(".") and "__pycache__" not in name]
    if store and is_beneath(store, os.path.normpath(folder)):
        store_name = os.path.relpath(store, folder)
        names = [name for name in names if not is_beneath(name, store_name)]
    if not relevance.is_log(pattern):  # logs may be the data
        names = [name for name in names if not relevance.is_log(name)]
    return NAME_SEPARATOR.join(sorted(names))


@functools.lru_cache(maxsize=4096)
def syntax_digest(source: bytes, remember: bool = False) -> str:
    """Return a digest of a module that does not change with its comments or its layout.

    Parsing a large library takes seconds, so each machine caches the digests. Only with `remember` is one written.
    """
    cache_file = machine_cache() / "syntax" / content_of(source)
    is_worth_caching = len(source) >= MIN_SOURCE_BYTES_TO_CACHE
    cached = on_disk(str(cache_file)) if is_worth_caching else None
    if cached and len(cached) == DIGEST_LENGTH:  # otherwise it is half written
        return cached.decode()
    try:
        digest = content_of(ast.dump(ast.parse(source)).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return content_of(source)
    if remember and is_worth_caching:
        with contextlib.suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            cache_file.write_text(digest)
    return digest
