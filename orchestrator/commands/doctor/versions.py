"""Checks that every node of a cluster has the driver's versions."""

from collections.abc import Iterator, Mapping

from orchestrator.cluster import hooks
from orchestrator.commands.doctor.check import Check, failed, passed
from orchestrator.core.formatting import format_count


def check_new_nodes(checked_nodes: set[str]) -> Iterator[Check]:
    """Yield one check for all nodes whose ids are not in `checked_nodes`, if there are any, and add their ids to it."""
    from orchestrator.cluster import installed_versions, nodes  # these import Ray

    versions = installed_versions.ask_nodes(skip=checked_nodes)
    if not versions.by_node:
        return
    checked_nodes.update(versions.by_node)
    problems = list(differences(versions.driver, versions.by_node, nodes.addresses()))
    if not hooks.is_tested():
        problems.append(f"This is Ray {hooks.version()}, and only {hooks.TESTED} has been tested.")
    if problems:
        yield failed("versions", "\n".join(problems))
    else:
        listed = ", ".join(f"{name} {version}" for name, version in versions.driver.items())
        yield passed("versions", f"{listed}, on {format_count(len(versions.by_node), 'node')}")


def differences(
    expected: Mapping[str, str], by_node: Mapping[str, Mapping[str, str] | None], addresses: Mapping[str, str]
) -> Iterator[str]:
    """Yield a sentence for each node that has other versions than the expected ones, or has not answered."""
    for node_id, installed in by_node.items():
        if installed is None:
            yield f"{addresses[node_id]} could not run a task."
            continue
        mismatches = [
            f"{name} {installed.get(name, 'missing')}, not {version}"
            for name, version in expected.items()
            if installed.get(name) != version
        ]
        if mismatches:
            yield f"{addresses[node_id]} has {'; '.join(mismatches)}."
