"""Chooses the backend for a store's location."""

from pathlib import Path

from orchestrator.store.backends.local import LocalFiles
from orchestrator.store.backends.protocol import Files


def open_files(location: str, threads: int | None = None, patience: float | None = None) -> Files:
    """Return the files in a local folder or at an s3:// address.

    Args:
        threads: How many files are transferred to or from a bucket at once.
        patience: For how many seconds a call is retried while a bucket is down.
    """
    if location.startswith("s3://"):
        from orchestrator.store.backends.s3 import S3Files  # boto3 is slow to import

        return S3Files(location, threads, patience)
    return LocalFiles(Path(location))
