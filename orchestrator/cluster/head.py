"""The process that holds the embedded cluster, and ends all of it when its standard input closes."""

import contextlib
import json
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import psutil

from orchestrator.cluster import hooks
from orchestrator.cluster.hooks import forkserver
from orchestrator.core.platforms import adopt_orphans


def hide_home(scratch: Path) -> None:
    """Ray asks cloud metadata addresses where it is, unless HOME holds a cluster config."""
    home = Path.home()
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ):
        token = home / ".ray" / "auth_token"  # Ray's usual place, where the driver will look
        if not token.exists():
            token.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=token.parent) as draft, contextlib.suppress(FileExistsError):
                print(secrets.token_hex(32), end="", file=draft, flush=True)
                os.link(draft.name, token)
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(token)
    os.environ.update(SWEEP_HOME=str(home), HOME=str(scratch))


def allotted_cpus() -> int | None:
    """Within a Slurm job, Ray would count the whole node's."""
    return int(os.environ["SLURM_CPUS_ON_NODE"]) if "SLURM_CPUS_ON_NODE" in os.environ else None


def start(options: dict[str, Any], scratch: Path) -> dict[str, Any]:
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any other program would starve the trials
    if not options["listen"]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not options["dashboard"]:  # then nothing reads these
        os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
        os.environ.setdefault("RAY_enable_metrics_collection", "0")
        os.environ.setdefault("REPORTER_UPDATE_INTERVAL_MS", "3600000")  # each update inspects every worker process
    if sys.platform == "linux" and os.environ.get("SWEEP_FORK") != "0" and hooks.is_tested():
        forkserver.start(scratch, options["preload"])
    import ray

    from orchestrator.cluster.hooks import patches

    patches.trim_head(options["dashboard"])
    hide_home(scratch)
    resources = options["resources"]
    context = ray.init(
        address="local",  # a stale address file would capture a bare init
        num_cpus=resources.pop("CPU", allotted_cpus()),
        num_gpus=resources.pop("GPU", None),
        resources=resources,
        include_dashboard=options["dashboard"],
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=str(scratch / "r"),  # Ray opens it to all, and its logs hold all that trials print
        **({"_node_ip_address": options["listen"]} if options["listen"] else {}),
    )
    return {"address": context.address_info["gcs_address"], "dashboard": context.dashboard_url or None}


def end(scratch: Path) -> NoReturn:
    """Nothing in the cluster holds state that the store lacks, so there is nothing to drain."""
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    adopt_orphans()  # so that end() finds them
    options = json.loads(sys.argv[1])
    scratch = Path(options["scratch"])
    answer = os.fdopen(os.dup(1), "w")
    log = os.open(scratch / "head.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        info = start(options, scratch)
    except Exception as error:
        info = {"error": f"{type(error).__name__}: {error}"}
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver decides when the cluster goes
    with contextlib.suppress(OSError):
        print(json.dumps(info), file=answer, flush=True)
        sys.stdin.read()
    end(scratch)


if __name__ == "__main__":
    main()
