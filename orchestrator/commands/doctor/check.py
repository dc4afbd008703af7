"""A check's result, and what to do when it fails."""

from typing import Literal, NamedTuple

from orchestrator.cluster import hooks
from orchestrator.core.redaction import without_password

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
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    advice: str = ""


def failed(name: str, cause: object, advice: str = "") -> Check:
    return Check(name, "failed", without_password(str(cause))[:1500], ADVICE[advice or name])


def skipped(names: tuple[str, ...], lacking: str) -> list[Check]:
    return [Check(name, "skipped", f"It needs the {lacking}.") for name in names]
