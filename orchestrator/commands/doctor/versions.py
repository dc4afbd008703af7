"""What is installed on each node of a cluster."""

from collections.abc import Collection, Iterator

import ray

from orchestrator.cluster import connection

PATIENCE = 60.0  # seconds


def on_nodes(but: Collection[str]) -> tuple[dict[str, str], dict[str, dict[str, str] | None]]:
    """The driver's versions, and those of each node by its id. None for a node that does not answer."""

    def installed() -> dict[str, str]:  # nested, so that it is sent whole to a node that lacks this package
        import contextlib
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib
        import platform

        found = {"python": platform.python_version()}
        for name in ("ray", "torch", "transformers", "numpy", "pydantic"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(name).partition("+")[0]  # a head may have a CPU's build
        if (package := importlib.util.find_spec("orchestrator")) and package.origin:
            sources = sorted(pathlib.Path(package.origin).parent.rglob("*.py"))
            found["sweep"] = hashlib.sha256(b"".join(x.read_bytes() for x in sources)).hexdigest()[:8]
        return found

    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in but]
    task = ray.remote(num_cpus=0, max_retries=0)(installed)
    asked = {node: task.options(scheduling_strategy=connection.on_node(node)).remote() for node in nodes}
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=PATIENCE)
    answers: dict[str, dict[str, str] | None] = {}
    for node, answer in asked.items():
        try:
            answers[node] = ray.get(answer, timeout=0)
        except ray.exceptions.RayError:
            answers[node] = None
    return installed(), answers


def differences(own: dict[str, str], others: dict[str, dict[str, str] | None]) -> Iterator[str]:
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    for node, theirs in others.items():
        if theirs is None:
            yield f"{addresses[node]} could not run a task."
        elif other := [f"{x} {theirs.get(x, 'missing')}, not {own[x]}" for x in own if theirs.get(x) != own[x]]:
            yield f"{addresses[node]} has {'; '.join(other)}."
