"""Holds what each worker of a Train run does: it joins its group, and then runs trial after trial."""

import contextlib
import importlib
import os
import sys

import ray
import ray.train
from ray.actor import ActorHandle

from orchestrator.cluster.hooks import sessions
from orchestrator.cluster.link import MailboxLink
from orchestrator.core.messages import GroupReady
from orchestrator.training.devices import DEVICES
from orchestrator.worker.descriptor_filter import DescriptorFilter
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member, Peer
from orchestrator.worker.runner import Worker
from orchestrator.worker.stacks import StackFile


def serve(mailbox: ActorHandle, group: int, device: str, preload: list[str], launches_process: bool) -> None:
    """Join the group, and run the trials that the mailbox hands out until the group is closed.

    Args:
        device: The name of the kind of device that was asked for.
        preload: Modules to import before the group says that it is ready.
        launches_process: Whether the trials start another program. The worker then leaves the device to that program.
    """
    _remove_own_folder_from_path()
    output = TrialOutput(DescriptorFilter())
    train_context = ray.train.get_context()
    runtime = ray.get_runtime_context()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sessions.install()
    rank = train_context.get_world_rank()
    world_size = train_context.get_world_size()
    requested_device = DEVICES[device]
    device_ids = [str(device_id) for device_id in runtime.get_accelerator_ids().get(requested_device.resource, [])]

    def meet_peers(this_peer: Peer) -> list[Peer]:
        peers = ray.get(mailbox.join.remote(group, rank, world_size, runtime.current_actor, this_peer))
        if not peers:  # the group was closed meanwhile
            sys.exit()
        return peers

    stack_file = StackFile()
    peer = Peer(
        node=runtime.get_node_id(),
        address=ray.util.get_node_ip_address(),
        devices=device_ids,
        stack_file=stack_file.path,
    )
    member = Member(rank, world_size, peer, requested_device, meet_peers, launches_process)
    for module in preload:
        with contextlib.suppress(ImportError):  # the trial will report it
            importlib.import_module(module)

    link = MailboxLink(mailbox, group, member.ranks)
    worker = Worker(member, link, output, stack_file)
    link.pulse = worker.pulse
    ready = GroupReady(
        group=group,
        device=member.kind.name,
        description=member.kind.description(),
        has_bf16=member.kind.has_bf16(),
        nodes=member.nodes,
    )
    while assignment := link.next_assignment(ready):
        worker.work(assignment)


def _remove_own_folder_from_path() -> None:
    """Take this package's folder off `sys.path`.

    Ray adds the folder of the driver's script, and from there our `data` package would hide the user's. The folder is
    recognized by the file `core/usercode.py` in it.
    """
    sys.path[:] = [entry for entry in sys.path if not os.path.isfile(os.path.join(entry, "core", "usercode.py"))]
