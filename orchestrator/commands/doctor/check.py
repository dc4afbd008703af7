"""Defines a check's result, and the advice for each kind of failure."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from orchestrator.cluster import hooks
from orchestrator.core.redaction import without_password

MAX_DETAIL_CHARACTERS = 1500
ADVICE = {
    "store": "Check the address, and for S3 the AWS keys and endpoint. Every node needs the rights to read, list, "
    "write and delete there, and an S3 server must honour If-None-Match. `store=ADDRESS` names another place.",
    "tracker": "Check tracking.uri or $MLFLOW_TRACKING_URI, the credentials, and the rights to its artifacts. After "
    "a 403, add this name to the server's --allowed-hosts. `tracking=false` runs without it.",
    "cluster": "Run this on a node of the cluster, or through `ray job submit`, with the cluster's RAY_AUTH_TOKEN.",
    "versions": f"Install the same checkout on every node, with `--constraint constraints.txt` (Ray {hooks.TESTED}).",
    "workers": "Ask in `resources` for no more than the cluster has free. With several nodes, all must see the store.",
    "device": "Install a build of torch for this device, and check its driver with nvidia-smi or neuron-ls. "
    "`resources.accelerator=cpu` trains on the CPU.",
    "collective": "The nodes must reach each other on every port. Under resources.env, name their network in "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and see why with NCCL_DEBUG=INFO. A container needs a large /dev/shm.",
    "step": "Try train.precision=fp32. If that passes, this device's driver or build of torch lacks that precision.",
    "checkpoint": "The workers need the same rights in the store as the driver, and room in cache.folder.",
}


class Check(NamedTuple):
    """The result of one check."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    advice: str = ""  # what to do about a failure


def passed(name: str, detail: str) -> Check:
    """Return the result of a check that has passed."""
    return Check(name=name, status="ok", detail=detail)


def failed(name: str, cause: str | Exception, advice_topic: str = "") -> Check:
    """Return the result of a check that has failed, with the ADVICE for its name or for another topic."""
    detail = without_password(str(cause))[:MAX_DETAIL_CHARACTERS]
    return Check(name=name, status="failed", detail=detail, advice=ADVICE[advice_topic or name])


def skipped(names: Sequence[str], lacking: str) -> list[Check]:
    """Return the results of checks that cannot run, because the check named `lacking` has failed."""
    return [Check(name=name, status="skipped", detail=f"It needs the {lacking}.") for name in names]
