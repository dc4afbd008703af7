"""Makes a worker a member of its group: its device, its environment and torch.distributed."""

import os
import socket
import tempfile
import uuid
from typing import Any, NoReturn

import psutil
import ray
import ray.train
from ray.train.v2._internal.execution.context import get_train_context

from orchestrator.core.errors import TrialError
from orchestrator.training.devices import DEVICES
from orchestrator.trial.ranks import Ranks


def _refuse_barrier() -> NoReturn:
    raise TrialError(
        "ray.train.report and ray.train.collective do not work in a sweep. Use trial.report and torch.distributed."
    )


class Membership:
    def __init__(self, mailbox: Any, number: int, device_name: str) -> None:
        context, runtime = ray.train.get_context(), ray.get_runtime_context()
        get_train_context().get_synchronization_actor = _refuse_barrier
        self.rank, self.size = context.get_world_rank(), context.get_world_size()
        self.node, self.address = runtime.get_node_id(), ray.util.get_node_ip_address()
        asked = DEVICES[device_name]
        own = [str(item) for item in runtime.get_accelerator_ids().get(asked.resource, [])]
        listener = socket.create_server(
            (self.address, 0), family=socket.AF_INET6 if ":" in self.address else socket.AF_INET
        )
        facts = {"node": self.node, "address": self.address, "port": listener.getsockname()[1], "devices": own}
        facts["file"] = os.path.join(tempfile.gettempdir(), f"sweep-group-{uuid.uuid4().hex}")
        members = ray.get(mailbox.join.remote(number, self.rank, self.size, runtime.current_actor, facts))
        if members is None:
            raise SystemExit
        beside = [rank for rank, member in enumerate(members) if member["node"] == self.node]
        self.local_rank = beside.index(self.rank)
        os.environ.update(asked.environment(own, [item for rank in beside for item in members[rank]["devices"]]))
        self._describe(members, beside)
        self.kind = asked if asked.available() else DEVICES["cpu"]  # the driver warns of the difference
        self.device = self.kind.select(own)
        claimed = [(member["node"], item) for member in members for item in member["devices"]]
        self.backend = self.kind.backend if len(set(claimed)) == len(claimed) else "gloo"  # NCCL cannot share a GPU
        self._store = self._meet(members[0], listener, one_node=len(beside) == self.size)
        self._generation = 0
        self.ensure_process_group()
        self.ranks = Ranks(self.rank, self.size, self._store)

    def _describe(self, members: list[dict[str, Any]], beside: list[int]) -> None:
        """The variables that torchrun would set."""
        nodes = list(dict.fromkeys(member["node"] for member in members))
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank}
        values |= {
            "LOCAL_WORLD_SIZE": len(beside),
            "GROUP_RANK": nodes.index(self.node),
            "GROUP_WORLD_SIZE": len(nodes),
        }
        values |= {"MASTER_ADDR": members[0]["address"], "MASTER_PORT": members[0]["port"]}
        os.environ.update({name: str(value) for name, value in values.items()})
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        for interface, addresses in psutil.net_if_addrs().items():
            if any(item.address == self.address for item in addresses):  # Gloo would go by the host's name
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def _meet(self, first: dict[str, Any], listener: socket.socket, one_node: bool) -> Any:
        import torch.distributed as dist

        with listener:
            if self.size == 1:
                return dist.HashStore()
            if one_node:
                return dist.FileStore(first["file"], self.size)
            descriptor = listener.detach() if self.rank == 0 else None
            return dist.TCPStore(
                first["address"], first["port"], self.size, self.rank == 0, master_listen_fd=descriptor
            )

    def ensure_process_group(self) -> None:
        """Also after a trial that ended with destroy_process_group, as scripts do."""
        import torch.distributed as dist

        if not dist.is_initialized():
            self._generation += 1
            store = dist.PrefixStore(f"default-{self._generation}", self._store)
            dist.init_process_group(self.backend, store=store, rank=self.rank, world_size=self.size)

    def facts(self) -> dict[str, Any]:
        return {"device": self.kind.name, "description": self.kind.description(), "bf16": self.kind.has_bf16()}
