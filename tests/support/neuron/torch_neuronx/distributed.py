"""The `neuron` process group, on Gloo. Set-up follows distributed/backend.py, and the calls csrc/distributed/NeuronBackend.cpp."""

import os

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from . import memory, operators, runtime

world_size = None


def set_up(store, rank, size):
    """For the first group of a process only, even if that is destroyed later."""
    assert not runtime.held, "The Neuron runtime has started before init_process_group"
    # Without both, the real one counts the ranks on this host, and here that is all of them.
    told = "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ
    local = (int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])) if told else (rank, size)
    if not 0 <= local[0] < local[1]:
        raise ValueError(f"Local rank {local[0]} is out of range")
    os.environ["NEURON_RT_VISIBLE_CORES"] = os.environ.get("NEURON_RT_VISIBLE_CORES") or str(local[0])
    # Newer versions pick the local rank's core from a list. Older ones refuse it.
    assert len(runtime.visible()) == 1, "A process in a group must see exactly one core"
    runtime.first, runtime.local_size = local
    runtime.current = runtime.first
    runtime.start()
    # Rank 0 keeps this port, and the variable stays behind for child processes to inherit.
    if "NEURON_RT_ROOT_COMM_ID" not in os.environ:
        if rank == 0:
            store.set("port", str(os.getpid()))
        os.environ["NEURON_RT_ROOT_COMM_ID"] = f"{os.environ.get('MASTER_ADDR', 'localhost')}:{int(store.get('port'))}"
    root = os.environ["NEURON_RT_ROOT_COMM_ID"]
    if rank == 0:
        runtime.claim([f"port-{root}"])
    store.set(f"root-{rank}", root)
    if any(store.get(f"root-{other}").decode() != root for other in range(size)):
        raise RuntimeError("The ranks differ in NEURON_RT_ROOT_COMM_ID, so they would never meet")


def _twins(values):
    if not all(memory.on_device(x) for x in tree_leaves(values) if isinstance(x, torch.Tensor)):
        raise RuntimeError("The neuron process group takes only tensors on the device")
    return tree_map_only(torch.Tensor, memory.host, values)


def _done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def _collective(name):
    def call(self, *arguments, **options):
        if name == "allgather" and not all(x.numel() for x in arguments[1]):
            raise RuntimeError("The neuron process group cannot gather empty tensors")
        twins = _twins(arguments)
        getattr(self.gloo, name)(*twins, *options.values()).wait()
        tree_map_only(torch.Tensor, operators.narrow, twins[0])
        return _done(tree_leaves(arguments[0]))

    return call


def _point_to_point(name):
    def call(self, tensors, peer, tag):
        if not os.environ.get("NEURON_STANDIN_EFA"):
            raise RuntimeError(f"Only newer versions have {name}, and they need EFA for it even within a node")
        if peer == self.rank() or not tensors[0].is_contiguous():
            raise RuntimeError(f"{name} needs another rank and a contiguous tensor")
        return getattr(self.gloo, name)(_twins(tensors), peer, tag)

    return call


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        global world_size
        super().__init__(rank, size)
        if world_size is None:
            set_up(store, rank, size)
            world_size = size
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    allreduce, broadcast, reduce = map(_collective, ("allreduce", "broadcast", "reduce"))
    allgather, gather, scatter = map(_collective, ("allgather", "gather", "scatter"))
    _allgather_base = all_gather_single = _collective("_allgather_base")
    _reduce_scatter_base = reduce_scatter_single = _collective("_reduce_scatter_base")
    send, recv = map(_point_to_point, ("send", "recv"))

    def allgather_into_tensor_coalesced(self, outputs, inputs, opts=None):
        for output, tensor in zip(outputs, inputs, strict=True):
            self._allgather_base(output, tensor)
        return _done(outputs)

    all_gather_single_coalesced = allgather_into_tensor_coalesced

    def barrier(self, opts=None):
        if self.size() != world_size:
            raise RuntimeError("The neuron backend has a barrier only for the whole world")
        return self.gloo.barrier()

    def getBackendName(self):
        return "neuron"

    def _set_group_name(self, name):
        self._name = name

    group_name = property(lambda self: self._name)
    _device_types = property(lambda self: [torch.device("neuron")])


def register():
    dist.Backend.register_backend("neuron", Group, devices=["neuron"])
