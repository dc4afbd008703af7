"""`sweep doctor` tries the store, the tracker and the cluster as a sweep would use them."""

from orchestrator.commands.doctor.run import run_checks as checks  # noqa: F401  # SHIM
