"""Holds the hooks that decide which tasks Ray's dashboard lists, and what it shows as their logs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import ray
from ray.actor import ActorHandle

from orchestrator.cluster import hooks

SYSTEM_THREAD = "_ray_system"  # a concurrency group that every actor has
EVENTS_OPTION = "enable_task_events"


def call_beside_other_calls(actor: ActorHandle, function: Callable[[object], None], name: str) -> ray.ObjectRef:
    """Run a function in an actor as a listed task with this name, on a thread that leaves the actor free for Train."""
    method = actor.__ray_call__.options(name=name, concurrency_group=SYSTEM_THREAD, enable_task_events=True)
    return method.remote(function)


def record_one_log_for_each_task() -> None:
    """Have Ray note which part of this actor's standard output each task wrote, and show that as its errors too.

    RAY_ENABLE_RECORD_ACTOR_TASK_LOGGING does the first. But Ray reads it when it is imported, which is before a forked
    worker has its variables.
    """
    worker = ray._private.worker.global_worker
    worker._enable_record_actor_task_log = True
    worker.set_err_file(worker.get_out_file_path())


def unlist_new_actors() -> None:
    """Keep the calls to all actors that this process makes from now on out of Ray's list of tasks.

    Train and Tune have no option for that. Train alone calls each worker every two seconds.
    """
    if hooks.ONLY_TRIALS_LISTED.on:
        options = ray._common.ray_option_utils.actor_options
        options[EVENTS_OPTION] = dataclasses.replace(options[EVENTS_OPTION], default_value=False)


@contextlib.contextmanager
def new_actors_unlisted() -> Iterator[None]:
    """Apply `unlist_new_actors` only during the block, since this process may go on as a user's program."""
    if not hooks.ONLY_TRIALS_LISTED.on:
        yield
        return
    options = ray._common.ray_option_utils.actor_options
    original = options[EVENTS_OPTION]
    unlist_new_actors()
    try:
        yield
    finally:
        options[EVENTS_OPTION] = original
