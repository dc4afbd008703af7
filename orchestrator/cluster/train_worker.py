"""Holds what each worker of a Train run does: it joins its group, and then runs trial after trial."""

import contextlib
import functools
import importlib
import os
import sys

import ray
import ray.train
from ray.actor import ActorHandle

from orchestrator.cluster import trial_tasks
from orchestrator.cluster.hooks import sessions
from orchestrator.cluster.link import MailboxLink
from orchestrator.core.messages import GroupClosed, GroupReady
from orchestrator.training import hub_kernels
from orchestrator.training.devices import DEVICES, UnusableDevice
from orchestrator.worker.descriptor_filter import DescriptorFilter
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member, Peer
from orchestrator.worker.runner import Worker
from orchestrator.worker.stacks import StackFile


def serve(
    mailbox: ActorHandle, group: int, device: str, preload: list[str], launches_process: bool, variables: dict[str, str]
) -> None:
    """Join the group, and run the trials that the mailbox hands out until the group is closed.

    Args:
        device: The name of the kind of device that was asked for.
        preload: Modules to import before the group says that it is ready.
        launches_process: Whether the trials start another program. The worker then leaves the device to that program.
        variables: Environment variables to set before any library reads them. Unlike those of a runtime environment,
            they are not in Ray's logs, and the Ray tasks that a trial starts do not inherit them.
    """
    os.environ.update(variables)
    hub_kernels.refuse()
    remove_own_folder_from_path()
    train_context = ray.train.get_context()
    rank = train_context.get_world_rank()
    world_size = train_context.get_world_size()
    tasks = trial_tasks.TrialTasks() if rank == 0 and trial_tasks.are_wanted() else None
    output = TrialOutput(tasks.descriptor_filter if tasks else DescriptorFilter())
    runtime = ray.get_runtime_context()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sessions.install()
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
    try:
        member = Member(rank, world_size, peer, requested_device, meet_peers, launches_process)
    except UnusableDevice as error:
        details = f"On the node {peer.address}, {error}"
        closed = GroupClosed(group=group, cause="torch cannot use its device", details=details, halts=True)
        ray.get(mailbox.close.remote(closed))
        return
    for module in preload:
        with contextlib.suppress(ImportError):  # the trial will report it
            importlib.import_module(module)

    link = MailboxLink(mailbox, group, member.ranks, tasks)
    worker = Worker(member, link, output, stack_file)
    link.pulse = worker.pulse
    ready = _announcement(group, member)
    while assignment := link.next_assignment(ready):
        worker.work(assignment)


def _announcement(group: int, member: Member) -> GroupReady:
    """Return the message that says that the group is ready, and on which device."""
    kind = member.kind
    placed = functools.partial(
        GroupReady, group=group, device=kind.name, nodes=member.nodes, device_ids=member.device_ids
    )
    if not member.torch_problem:
        return placed(description=kind.description(), has_bf16=kind.has_bf16())
    warning = (
        f"The script is given a {kind.name} that the workers' own torch cannot use. That matters only if the script "
        f"uses the same torch. {member.torch_problem}"
    )
    return placed(description=kind.name, has_bf16=False, warning=warning)


def remove_own_folder_from_path() -> None:
    """Take this package's folder off `sys.path`.

    Ray adds the folder of the driver's script, and from there our `data` package would hide the user's. The folder is
    recognized by the file `core/usercode.py` in it.
    """
    sys.path[:] = [entry for entry in sys.path if not os.path.isfile(os.path.join(entry, "core", "usercode.py"))]
