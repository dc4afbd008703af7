"""Records the S3 objects and prefixes that a trial's command or params name, by their ETags."""

import time

from orchestrator.core.errors import StoreError
from orchestrator.core.reads import ABSENT, Read
from orchestrator.core.values import digest
from orchestrator.store.digests import DIGEST_LENGTH

PATIENCE = 1.0  # seconds. The program may reach an address by other means than ours, and must not wait long for us
MAX_SHARE_OF_TIME = 0.01  # that listing one address may take

# What this process last found at each address, and until when that may stand in for a new listing.
_latest: dict[str, tuple[str | None, float]] = {}


def object_content(address: str) -> str | None:
    """Return a digest of the ETags at an s3:// address, ABSENT if nothing is there, or None if S3 does not say."""
    from orchestrator.store.backends.s3 import S3Files  # boto3 is slow to import

    try:
        etags = S3Files(address, patience=PATIENCE).etags()
    except StoreError:
        return None
    return digest(etags, DIGEST_LENGTH) if etags else ABSENT


def _recent_content(address: str) -> str | None:
    """Return what `object_content` gives. An address that is slow to list, or fails, is not listed for each trial."""
    content, valid_until = _latest.get(address, (None, 0.0))
    began = time.monotonic()
    if began >= valid_until:
        content = object_content(address)
        seconds = time.monotonic() - began
        is_costly = content is None or seconds > PATIENCE
        _latest[address] = (content, began + seconds / MAX_SHARE_OF_TIME if is_costly else 0.0)
    return content


class NamedObject:
    """An s3:// address that was given to the trial, with what it held at that time."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._content = _recent_content(address)

    def first_reads(self) -> list[Read]:
        """Return what to record at the trial's start."""
        if self._content in (None, ABSENT):
            return []
        return [Read(kind="object", name=self._address, content=str(self._content))]

    def last_reads(self) -> list[Read]:
        """Return what to record at the trial's end. An address that the trial has filled is an output."""
        content = _recent_content(self._address)
        if self._content is None or content is None or content == self._content:
            return []
        if self._content == ABSENT:
            return [Read(kind="output", name=self._address)]
        return [Read(kind="changed", name=self._address, detail=content)]
