"""Makes a worker a member of its group: its device, its environment and torch.distributed."""

import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from orchestrator.training.devices import DEVICES, Device
from orchestrator.trial.ranks import Ranks

# Lightning and others would take the task that started Ray for the trial's own rank.
SLURM_TASK = [f"SLURM_{x}" for x in ("NTASKS", "NTASKS_PER_NODE", "NPROCS", "PROCID", "LOCALID", "NODEID")]


@dataclass
class Peer:
    """What the workers of a group tell each other. They meet at rank 0's port, or on one node in its file."""

    node: str
    address: str
    devices: list[str]
    port: int = 0
    pid: int = field(default_factory=os.getpid)
    stack_file: str = ""
    file: str = field(default_factory=lambda: os.path.join(tempfile.gettempdir(), f"sweep-group-{uuid.uuid4().hex}"))


class Member:
    def __init__(
        self, rank: int, size: int, me: Peer, asked: Device, join: Callable[[Peer], list[Peer]], launches: bool = False
    ) -> None:
        """A worker that `launches` a program leaves the device to it, since a NeuronCore serves one process."""
        self.rank, self.size, self.node, self.address, own = rank, size, me.node, me.address, me.devices
        listener = socket.create_server(
            (me.address, 0), family=socket.AF_INET6 if ":" in me.address else socket.AF_INET
        )
        me.port = listener.getsockname()[1]
        members = join(me)
        beside = [rank for rank, member in enumerate(members) if member.node == self.node]
        self.nodes = frozenset(member.node for member in members)
        self.local_rank = beside.index(self.rank)
        on_node = [item for rank in beside for item in members[rank].devices]
        os.environ.update(asked.environment(own, on_node, launches and size == 1))
        self._describe(members, beside)
        self.kind = asked if asked.available() else DEVICES["cpu"]  # the driver warns of the difference
        self.held = DEVICES["cpu"] if launches else self.kind
        claimed = [(member.node, item) for member in members for item in member.devices]
        shared = len(set(claimed)) < len(claimed)
        if launches and shared and asked.visible:
            self._pose_as_node(asked.visible, own)
        self.backend = "gloo" if shared else self.held.backend  # NCCL cannot share a GPU
        self._store = self._meet(members[0], listener, one_node=len(beside) == self.size)
        self._generation = 0
        self.ensure_process_group()
        self.device = self.held.select(own)  # last, or Neuron would refuse to make the group
        self.ranks = Ranks(self.rank, self.size, self._store, self.local_rank)

    def _describe(self, members: list[Peer], beside: list[int]) -> None:
        """The variables that torchrun would set."""
        nodes = list(dict.fromkeys(member.node for member in members))
        values: dict[str, object] = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank}
        values |= {
            "LOCAL_WORLD_SIZE": len(beside),
            "GROUP_RANK": nodes.index(self.node),
            "GROUP_WORLD_SIZE": len(nodes),
        }
        values |= {"MASTER_ADDR": members[0].address, "MASTER_PORT": members[0].port}
        os.environ.update({name: str(value) for name, value in values.items()})
        for name in SLURM_TASK:
            os.environ.pop(name, None)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        for interface, addresses in psutil.net_if_addrs().items():
            if any(item.address == self.address for item in addresses):  # Gloo would go by the host's name
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def _pose_as_node(self, visible: str, own: list[str]) -> None:
        """Programs take LOCAL_RANK for their GPU's index, and CUDA cannot list one GPU twice."""
        os.environ.update({visible: ",".join(own), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"})
        os.environ.update(GROUP_RANK=str(self.rank), GROUP_WORLD_SIZE=str(self.size))

    def _meet(self, first: Peer, listener: socket.socket, one_node: bool) -> Any:
        import torch.distributed as dist

        with listener:
            if self.size == 1:
                return dist.HashStore()
            if one_node:
                return dist.FileStore(first.file, self.size)
            descriptor = listener.detach() if self.rank == 0 else None
            return dist.TCPStore(first.address, first.port, self.size, self.rank == 0, master_listen_fd=descriptor)

    def ensure_process_group(self) -> None:
        """Also after a trial that ended with destroy_process_group, as scripts do."""
        import torch.distributed as dist

        if not dist.is_initialized():
            self._generation += 1
            store = dist.PrefixStore(f"default-{self._generation}", self._store)
            dist.init_process_group(self.backend, store=store, rank=self.rank, world_size=self.size)
