"""Lists the environment variables with which we run MLflow's library."""

import contextlib
import os
from collections.abc import Iterator, Mapping

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
# MLflow's own retries take minutes.
FAIL_FAST = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "60"}


def set_defaults(variables: Mapping[str, str]) -> None:
    """Set these variables in this process, except those that the user has set."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def defaults_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those variables only during the block, since the process may be a user's own, which goes on to use MLflow."""
    added = variables.keys() - os.environ.keys()
    set_defaults(variables)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
