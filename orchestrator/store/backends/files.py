"""Gives the backends' names at their former place."""  # SHIM

from orchestrator.store.backends.disk import disk_errors, files_under  # noqa: F401  # SHIM
from orchestrator.store.backends.factory import open_files  # noqa: F401  # SHIM
from orchestrator.store.backends.local import LocalFiles  # noqa: F401  # SHIM
from orchestrator.store.backends.protocol import LONGEST_OUTAGE, OUTAGE, Files  # noqa: F401  # SHIM
