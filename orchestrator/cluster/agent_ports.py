"""Chooses the ports of a Ray node's agents beforehand.

Left to choose their own, the agents must name them within 15 s, or the raylet aborts. No setting lengthens that time,
and on a busy machine or a network disk their imports take longer.
"""

import socket
import sys
from typing import NamedTuple

_reservations: list[socket.socket] = []  # they stay open for as long as this process lives


class AgentPorts(NamedTuple):
    """The ports of one node's agents, under the names that Ray has for them."""

    metrics_agent_port: int
    metrics_export_port: int
    dashboard_agent_listen_port: int
    runtime_env_agent_port: int


def reserve_agent_ports(address: str) -> AgentPorts:
    """Return four different free ports at this node's IP address.

    On Linux they stay bound, without listening. The kernel then gives them to nobody who asks for any free port, and
    the agents can still take them. Other systems do not allow the second binding, so there they are released.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sockets = [socket.socket(family) for _ in AgentPorts._fields]
    for reservation in sockets:
        reservation.bind((address, 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    ports = AgentPorts._make(reservation.getsockname()[1] for reservation in sockets)
    if sys.platform == "linux":
        _reservations.extend(sockets)
    else:
        for reservation in sockets:
            reservation.close()
    return ports
