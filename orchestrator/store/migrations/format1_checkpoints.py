"""Handles the file in which a script's checkpoint of format 1 holds its unreported metrics.

Format 2 keeps those in the checkpoint's ledger record, and the migration leaves checkpoint folders as they are.
"""

import json
from pathlib import Path
from typing import Any

UNREPORTED_FILE = ".unreported.json"


def reader_state(checkpoint: Path) -> dict[str, Any] | None:
    """Return what a checkpoint's file holds, as format 2's reader state, or None if it has no such file."""
    file = checkpoint / UNREPORTED_FILE
    if not file.exists():
        return None
    return {"unreported": json.loads(file.read_text())}
