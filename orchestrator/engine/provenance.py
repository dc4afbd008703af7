"""What is recorded about the surroundings of each run."""

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
from typing import Any

from orchestrator.spec.sweep import Spec

PACKAGES = ("sweep-orchestrator", "ray", "torch", "transformers", "datasets", "peft", "optuna", "mlflow", "numpy")


def collect(spec: Spec) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    commit = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
        commit = subprocess.run(
            command, cwd=spec.document.origin.folder, capture_output=True, text=True, timeout=5
        ).stdout.strip()
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")
    return {"host": platform.node(), "job": job, "git": commit or None, "versions": versions}
