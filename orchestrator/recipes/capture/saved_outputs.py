"""Keeps what a program gives beside its metrics: MLflow's params and artifacts, and its training loop's weights."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from orchestrator.core.records import Params
from orchestrator.recipes.capture.taps.events import Event
from orchestrator.trial.trial import Trial

MAX_PARAM_LENGTH = 6000  # as in MLflow
PER_RUN_FOLDER = re.compile(r"/version_\d+/|/tmp\w{8}/")  # the folders that Lightning and tempfile make


def mlflow_variables(scratch: Path, sources: Sequence[str] | None) -> dict[str, str]:
    """Return the environment variables that give the program's MLflow a scratch folder, unless it names a server.

    The program can then read its runs back from that folder, and MLflow makes no database of its own. The taps make
    the folder MLflow's default. Setting MLFLOW_TRACKING_URI instead would override a program that reads that variable
    with a fallback of its own. `sources` is `metrics.from`, and no variable is set if that leaves MLflow out.
    """
    if sources is not None and "mlflow" not in sources:
        return {}
    return {"SWEEP_MLFLOW_DEFAULT": scratch.as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}


def keep_params_or_artifacts(trial: Trial, event: Event) -> None:
    """Store the params or the artifacts that the program has given to MLflow. Any other event is ignored."""
    if event["kind"] == "params":
        # A long value is dropped and not cut, since half of a secret would not be redacted.
        values = {
            name: text if len(text) <= MAX_PARAM_LENGTH else "(too long)" for name, text in event["values"].items()
        }
        trial.context.tell(Params(id=trial.id, values=values))
    elif event["kind"] == "artifact":
        folders = [part for part in event["within"].split("/") if part not in ("", ".", "..")]
        for path in event["paths"]:
            if os.path.exists(path):
                trial.log_artifact(path, "/".join([*folders, os.path.basename(path)]))


def is_in_trial_folder(trial: Trial, path: str) -> bool:
    """Tell whether a path lies in the trial's own folder, once links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(trial.folder))


def copy_weights(trial: Trial, path: str, target: Path, step: int) -> int | None:
    """Copy what a training loop has saved at this step into `target`.

    Return the step of the copy. It is None if the files are gone, or if another trial may write to that path too.
    """
    try:
        if os.path.isdir(path):
            shutil.copytree(path, target, dirs_exist_ok=True)
        else:
            shutil.copy2(path, target)
        is_private = is_in_trial_folder(trial, path) or PER_RUN_FOLDER.search(path) or trial.id in path
    except (FileNotFoundError, shutil.Error):
        return None
    return step if is_private else None
