"""What is kept of a program beside its metrics: what it gives to MLflow, and what its training loop saves."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.core.records import Params
from orchestrator.trial.trial import Trial

LONGEST_PARAM = 6000  # as in MLflow
PER_RUN = re.compile(r"/version_\d+/|/tmp\w{8}/")  # the folders that Lightning and tempfile make


def mlflow_variables(scratch: Path, sources: Sequence[str] | None) -> dict[str, str]:
    """Unless a server is named, the program's MLflow gets a folder to read back from, and no database of its own.

    The taps make it MLflow's default. In MLflow's own variable it would hide what the program falls back on.
    """
    if sources is not None and "mlflow" not in sources:
        return {}
    return {"SWEEP_MLFLOW_DEFAULT": scratch.as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}


def keep(trial: Trial, event: dict[str, Any]) -> None:
    if event["kind"] == "params":  # a long one is not cut, since half of a secret would not be redacted
        values = {name: x if len(x) <= LONGEST_PARAM else "(too long)" for name, x in event["values"].items()}
        trial.context.tell(Params(trial.id, values))
    elif event["kind"] == "artifact":
        for path in filter(os.path.exists, event["paths"]):
            parts = [part for part in event["within"].split("/") if part not in ("", ".", "..")]
            trial.log_artifact(path, "/".join([*parts, os.path.basename(path)]))


def is_own(trial: Trial, path: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(trial.folder))


def copy_weights(trial: Trial, path: str, target: Path, step: int) -> int | None:
    """What a training loop has saved for this step. Gives the step, unless another trial may write there too."""
    with contextlib.suppress(FileNotFoundError, shutil.Error):
        shutil.copytree(path, target, dirs_exist_ok=True) if os.path.isdir(path) else shutil.copy2(path, target)
        return step if is_own(trial, path) or PER_RUN.search(path) or trial.id in path else None
    return None
