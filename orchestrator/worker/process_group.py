"""Makes a worker a member of its group: it sets up its device, its environment and torch.distributed."""

import contextlib
import os
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import psutil

from orchestrator.training.devices import DEVICES, Device, UnusableDevice
from orchestrator.trial.ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed import Store

# These describe the Slurm task that started Ray. Lightning and others would mistake them for the trial's own rank.
SLURM_TASK_VARIABLES = (
    "SLURM_NTASKS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NPROCS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_NODEID",
)
TORCHRUN_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT"),
)


def _new_rendezvous_file() -> str:
    return os.path.join(tempfile.gettempdir(), f"sweep-group-{uuid.uuid4().hex}")


@dataclass
class Peer:
    """What one worker tells the others of its group. They meet at rank 0's port, or on a single node in its file."""

    node: str
    address: str
    devices: list[str]  # the ids of those that it was given
    port: int = 0
    pid: int = field(default_factory=os.getpid)
    stack_file: str = ""
    file: str = field(default_factory=_new_rendezvous_file)


class Member:
    """This process as one rank of its worker group. Making one waits for all the others.

    Attributes:
        nodes: The node of each rank.
        device_ids: The first device of each rank on its node, or "" for a rank without one.
        local_rank: Its place among the workers on its own node.
        kind: The kind of device that its trials train on.
        torch_problem: Why this process's torch cannot use that kind, which only a launched program can do without.
        held: The kind of device that this process itself uses. It is the CPU if a launched program does the training.
        device: The torch device that its trials are given.
        ranks: Its channel to the other ranks.
    """

    def __init__(
        self, rank: int, size: int, me: Peer, asked: Device, join: Callable[[Peer], list[Peer]], launches: bool = False
    ) -> None:
        """Join the group, set the environment variables of a rank, and initialise torch.distributed.

        `me` describes this worker, and `join` announces it and returns all workers by rank. `asked` is the kind of
        device that the trials' resources ask for.

        A worker that `launches` a program leaves the device to that program, since a NeuronCore serves one process.
        Any other raises UnusableDevice if its torch cannot use the device.
        """
        self.rank = rank
        self.size = size
        self.node = me.node
        self.address = me.address
        family = socket.AF_INET6 if ":" in me.address else socket.AF_INET
        listener = socket.create_server((me.address, 0), family=family)
        me.port = listener.getsockname()[1]
        peers = join(me)

        ranks_on_node = [peer_rank for peer_rank, peer in enumerate(peers) if peer.node == self.node]
        devices_on_node = [device_id for peer_rank in ranks_on_node for device_id in peers[peer_rank].devices]
        self.nodes = tuple(peer.node for peer in peers)
        self.device_ids = tuple(peer.devices[0] if peer.devices else "" for peer in peers)
        self.local_rank = ranks_on_node.index(rank)
        os.environ.update(asked.environment(me.devices, devices_on_node, launches and size == 1))
        self._set_torchrun_variables(peers, workers_on_node=len(ranks_on_node))

        self.kind = asked
        self.torch_problem = asked.why_unusable()
        if self.torch_problem and not launches:  # a program may use another library, or another Python
            raise UnusableDevice(asked.name, self.torch_problem)
        self.held = DEVICES["cpu"] if launches else self.kind
        share_a_device = _share_a_device(peers)
        if launches and share_a_device and asked.visible:
            self._pose_as_own_node(asked.visible, me.devices)
        self.backend = "gloo" if share_a_device else self.held.backend  # NCCL cannot share a GPU

        self._store = self._open_rendezvous(peers[0], listener, one_node=len(ranks_on_node) == size)
        self._match_store_timeout()
        self._process_groups_made = 0
        self.ensure_process_group()
        self.device = self.held.select(me.devices)  # last, or Neuron would refuse to make the group
        self.ranks = Ranks(rank, size, self._store, self.local_rank)

    def _set_torchrun_variables(self, peers: list[Peer], workers_on_node: int) -> None:
        """Set the environment variables that torchrun would set, and remove Slurm's that contradict them.

        `peers` are all workers in the order of their ranks. Gloo is also told which network interface to use, unless
        the environment already names one.
        """
        nodes = list(dict.fromkeys(peer.node for peer in peers))
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.size),
            LOCAL_RANK=str(self.local_rank),
            LOCAL_WORLD_SIZE=str(workers_on_node),
            GROUP_RANK=str(nodes.index(self.node)),
            GROUP_WORLD_SIZE=str(len(nodes)),
            MASTER_ADDR=peers[0].address,
            MASTER_PORT=str(peers[0].port),
        )
        for name in SLURM_TASK_VARIABLES:
            os.environ.pop(name, None)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        # Left to itself, Gloo uses the address that the host's name resolves to, which other nodes may not reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self.address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def _pose_as_own_node(self, visible_variable: str, device_ids: list[str]) -> None:
        """Make a launched program see this worker as alone on a node, where several workers share one GPU.

        Programs take LOCAL_RANK for their GPU's index, and CUDA cannot list one GPU twice.
        """
        os.environ[visible_variable] = ",".join(device_ids)
        os.environ.update(
            LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(self.rank), GROUP_WORLD_SIZE=str(self.size)
        )

    def _open_rendezvous(self, rank_zero: Peer, listener: socket.socket, one_node: bool) -> "Store":
        """Return the key-value store that all ranks share. Only across nodes does rank 0 serve it on `listener`."""
        import torch.distributed as dist

        with listener:
            if self.size == 1:
                return dist.HashStore()
            if one_node:
                return dist.FileStore(rank_zero.file, self.size)
            is_server = self.rank == 0
            descriptor = listener.detach() if is_server else None
            return dist.TCPStore(rank_zero.address, rank_zero.port, self.size, is_server, master_listen_fd=descriptor)

    def _match_store_timeout(self) -> None:
        """Let the store wait as long as a collective call does, which torch arranges only for stores of its own.

        In their first collective call, NCCL's ranks wait in the store for rank 0, which may still be preparing data.
        """
        import torch.distributed as dist

        self._store.set_timeout(dist.default_pg_timeout)

    def ensure_process_group(self) -> None:
        """Make the default process group if there is none, as after a trial that called destroy_process_group."""
        import torch.distributed as dist

        if dist.is_initialized():
            return
        self._process_groups_made += 1
        store = dist.PrefixStore(f"default-{self._process_groups_made}", self._store)
        dist.init_process_group(self.backend, store=store, rank=self.rank, world_size=self.size)


@contextlib.contextmanager
def as_single_process() -> Iterator[None]:
    """Hide the worker's group during the block, so that no library waits for ranks that take no part."""
    import torch.distributed as dist

    variables = {name: os.environ.pop(name) for name in TORCHRUN_VARIABLES if name in os.environ}
    group = dist.GroupMember.WORLD
    dist.GroupMember.WORLD = None
    try:
        yield
    finally:
        dist.GroupMember.WORLD = group
        os.environ.update(variables)


def _share_a_device(peers: list[Peer]) -> bool:
    """Tell whether two workers have been given fractions of the same device."""
    claims = [(peer.node, device_id) for peer in peers for device_id in peer.devices]
    return len(set(claims)) < len(claims)
