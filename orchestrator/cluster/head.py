"""This program holds the embedded cluster, and ends all of it when its standard input closes.

It takes HeadOptions as JSON in its one argument, and prints one line of JSON: a HeadInfo, or an `error`. Ray is started
by a fork, so that the first process is free to end it at any moment, also while that start hangs.
"""

import contextlib
import json
import logging
import os
import secrets
import select
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn, TextIO

import psutil

from orchestrator.cluster import hooks
from orchestrator.cluster.embedded import PATIENT_ENV, HeadInfo, HeadOptions
from orchestrator.cluster.hooks import forkserver
from orchestrator.core.platforms import adopt_orphans

STDOUT = 1
STDERR = 2
PARENT_CHECK_EVERY = 1.0  # seconds


def hide_home(scratch: Path) -> None:
    """Make `scratch` the HOME, so that Ray does not query cloud metadata addresses to learn which cloud it runs in.

    Ray skips those queries if HOME holds a cluster config, so an empty one is written there. The real home is kept in
    SWEEP_HOME, from which workers restore their HOME.

    The head and the driver must still find the same auth token. Unless the environment gives one, the head is pointed
    at the token file in the real home, which is created if it is missing.
    """
    home = Path.home()
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    if "RAY_AUTH_TOKEN" not in os.environ and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        token_file = home / ".ray" / "auth_token"  # Ray's usual place, where the driver will look
        if not token_file.exists():
            _create_token(token_file)
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(token_file)
    os.environ.update(SWEEP_HOME=str(home), HOME=str(scratch))


def _create_token(token_file: Path) -> None:
    """Write a random token that only this user can read.

    The finished file is put in place by a hard link, which fails if the name exists. So when two heads do this at
    once, the first token stays.
    """
    token_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=token_file.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_hex(32))
        draft.flush()
        os.link(draft.name, token_file)


def allotted_cpus() -> int | None:
    """Return the CPUs that a Slurm job has on this node, or None outside a job. Ray would count the whole node's."""
    cpus = os.environ.get("SLURM_CPUS_ON_NODE")
    return None if cpus is None else int(cpus)


def _set_default_variables(options: HeadOptions) -> None:
    """Set the environment variables that suit a cluster for one sweep, unless the user has set them."""
    for name, value in PATIENT_ENV.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any other program would starve the trials
    if not options["listen"]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not options["dashboard"]:  # then nothing reads task events, metrics or the reporter's figures
        os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
        os.environ.setdefault("RAY_enable_metrics_collection", "0")
        os.environ.setdefault("REPORTER_UPDATE_INTERVAL_MS", "3600000")  # each update inspects every worker process


def start_cluster(options: HeadOptions, scratch: Path) -> HeadInfo:
    """Start Ray's head, and return where it can be reached.

    On Linux with the tested Ray, the fork servers start first, unless SWEEP_FORK is 0. They do the slow imports once,
    and Ray's workers then start as their forks.
    """
    _set_default_variables(options)
    if sys.platform == "linux" and os.environ.get("SWEEP_FORK") != "0" and hooks.is_tested():
        forkserver.start(scratch, options["preload"])
    # Ray is imported only now, since the servers must be forked before any thread exists.
    import ray

    from orchestrator.cluster.hooks import patches

    patches.start_workers_as_forks()
    patches.wait_for_slow_node()
    patches.skip_unused_services(options["dashboard"])
    hide_home(scratch)
    custom_resources = dict(options["resources"])
    cpus = custom_resources.pop("CPU", allotted_cpus())
    gpus = custom_resources.pop("GPU", None)
    listen_option = {"_node_ip_address": options["listen"]} if options["listen"] else {}
    context = ray.init(
        address="local",  # a stale address file would capture a bare init
        num_cpus=cpus,
        num_gpus=gpus,
        resources=custom_resources,
        include_dashboard=options["dashboard"],
        log_to_driver=False,
        logging_level=logging.ERROR,
        # Ray lets all users read its folder, and the logs hold all that trials print. So it goes inside a private one.
        _temp_dir=str(scratch / "r"),
        **listen_option,
    )
    address = context.address_info["gcs_address"]
    # `ray start` writes this file. Without it, a job that is submitted to this head joins any Ray on the machine.
    (scratch / "r" / "ray_current_cluster").write_text(address)
    return HeadInfo(address=address, dashboard=context.dashboard_url or None)


def kill_children_and_exit(scratch: Path) -> NoReturn:
    """Kill every descendant of this process, remove the scratch folder, and exit.

    Nothing in the cluster holds state that the store lacks, so there is nothing to drain.
    """
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        _reap_children()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _reap_children() -> None:
    """Wait for one child to end, and then collect all others that have."""
    with contextlib.suppress(ChildProcessError):
        ended_pid, _ = os.wait()
        while ended_pid:
            ended_pid, _ = os.waitpid(-1, os.WNOHANG)


def _start_and_reply(options: HeadOptions, scratch: Path, pipe_to_driver: TextIO) -> None:
    """Start the cluster, and tell the driver how that went."""
    reply: Mapping[str, object]
    try:
        reply = start_cluster(options, scratch)
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    with contextlib.suppress(OSError):
        print(json.dumps(reply), file=pipe_to_driver, flush=True)


def _wait_for_end(parent: int) -> None:
    """Block until the standard input closes, or the parent process has died.

    The second matters where the driver has forks of its own, which keep its end of the pipe open.
    """
    while os.getppid() == parent:
        closed, _, _ = select.select([sys.stdin], [], [], PARENT_CHECK_EVERY)
        if closed:
            return


def main() -> None:
    """Have a fork start the cluster, and end the cluster once the driver has gone."""
    parent = os.getppid()
    adopt_orphans()  # a process whose parent dies becomes our child, and so is also killed at the end
    options: HeadOptions = json.loads(sys.argv[1])
    scratch = Path(options["scratch"])
    pipe_to_driver = os.fdopen(os.dup(STDOUT), "w")
    log_file = os.open(scratch / "head.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log_file, STDOUT)
    os.dup2(log_file, STDERR)
    first_process = os.getpid()
    if os.fork() == 0:
        _start_and_reply(options, scratch, pipe_to_driver)
        parent = first_process
    else:
        pipe_to_driver.close()  # so that the driver reads the pipe's end if the fork dies
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver decides when the cluster goes
    _wait_for_end(parent)
    kill_children_and_exit(scratch)


if __name__ == "__main__":
    main()
