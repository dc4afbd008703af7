"""Says where a tracker's own files go."""

from pathlib import Path

from orchestrator.core.values import digest


def local_folder(store_location: str) -> Path:
    """Return the folder for a store's tracker files: the store itself, or one in the home folder if that is on S3."""
    if store_location.startswith("s3://"):
        return Path.home() / ".sweep" / digest(store_location)
    return Path(store_location)
