"""Asks each node of the connected cluster what is installed on it."""

from collections.abc import Collection
from typing import NamedTuple

import ray

from orchestrator.cluster import nodes

REPLY_TIMEOUT = 60.0  # seconds


class ClusterVersions(NamedTuple):
    """The versions of Python and of the main packages, by name. `sweep` stands for a digest of our own source."""

    driver: dict[str, str]
    by_node: dict[str, dict[str, str] | None]  # by the node's id, with None for one that does not answer


def ask_nodes(skip: Collection[str]) -> ClusterVersions:
    """Return the versions in this process, and on each live node whose id is not in `skip`."""

    def installed() -> dict[str, str]:
        """Return this process's versions. It is nested, so that it is sent whole to a node that lacks this package."""
        import contextlib
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib
        import platform

        versions = {"python": platform.python_version()}
        for name in ("ray", "torch", "transformers", "numpy", "pydantic"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                # The part after a plus is left out, since a head may have the CPU build of the same version.
                versions[name] = importlib.metadata.version(name).partition("+")[0]
        package = importlib.util.find_spec("orchestrator")
        if package and package.origin:
            sources = sorted(pathlib.Path(package.origin).parent.rglob("*.py"))
            versions["sweep"] = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
        return versions

    node_ids = [node["NodeID"] for node in nodes.live_nodes() if node["NodeID"] not in skip]
    task = ray.remote(num_cpus=0, max_retries=0)(installed)
    requests = {node_id: task.options(scheduling_strategy=nodes.pinned_to(node_id)).remote() for node_id in node_ids}
    ray.wait(list(requests.values()), num_returns=len(requests), timeout=REPLY_TIMEOUT)
    by_node: dict[str, dict[str, str] | None] = {}
    for node_id, request in requests.items():
        try:
            by_node[node_id] = ray.get(request, timeout=0)
        except ray.exceptions.RayError:
            by_node[node_id] = None
    return ClusterVersions(driver=installed(), by_node=by_node)
