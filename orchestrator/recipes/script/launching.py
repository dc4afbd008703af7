"""The command line, the folder and the environment that a trial's script starts with."""

import json
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

import yaml

from orchestrator.core.usercode import import_root
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture import tracked
from orchestrator.recipes.script import arguments, commands
from orchestrator.recipes.script.checkpoints import CheckpointFolder
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.events import Events
from orchestrator.recipes.script.process import Process
from orchestrator.trial.inputs import with_startup
from orchestrator.trial.overlay import on_disk
from orchestrator.trial.trial import Trial

STANDIN = Path(__file__).with_name("standin")
WANDB_VERSION = "0.22.0"
TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


def free_port() -> int:
    address = os.environ.get("MASTER_ADDR", "127.0.0.1")
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


def may_save(config: Config, trial: Trial) -> bool:
    """Whether the script seems to know of the checkpoint folder."""
    code = [*trial.context.inputs.copy.values(), *filter(None, [on_disk(config.script or "")])]
    named = "{trial.checkpoint}" in json.dumps([config.command, config.params, config.resume])
    return named or any(b"SWEEP_TRIAL_CHECKPOINT" in source for source in code)


def start(config: Config, trial: Trial, folder: CheckpointFolder, scratch: Path, events: Events, port: int) -> Process:
    """`port` is where the script's ranks meet, or 0 for a script that runs alone."""
    style = config.arguments.style
    facts = placeholders.of(trial) | {"checkpoint": str(folder.path)}
    params, spelling = placeholders.in_params(config.params, facts), config.spelling
    params = arguments.as_the_agent_has_them(params) if config.wandb else params
    values = arguments.named(params, config.arguments.groups, spelling)
    document = json.dumps(values if config.wandb else params if spelling.nulls else arguments.without_nulls(params))
    (file := scratch / "params.json").write_text(document)
    words = [placeholders.in_text(word, facts) for word in config.command]
    words = arguments.fill(_with_interpreter(words), values, file, style, spelling)
    if trial.checkpoint and config.resume:
        words += [placeholders.in_text(word, facts | {"saved": str(folder.newest())}) for word in config.resume]

    environment = {name: value for name, value in os.environ.items() if not TORCHRUN.fullmatch(name)}
    environment |= {f"SWEEP_TRIAL_{name.upper()}": value for name, value in facts.items()}
    environment |= {"PATH": commands.search_path(), "PYTHONUNBUFFERED": "1", "SWEEP_PARAMS_FILE": str(file)}
    environment |= events.variables | {"SWEEP_SPARES": "" if folder.is_known else str(folder.spares)}
    environment |= tracked.mlflow_variables(scratch / "mlruns", config.metrics.sources)
    if port:
        environment |= _torchrun(trial, port)
    if "env" in arguments.styles(config.command, style):
        environment |= {arguments.variable(name): arguments.text(value, spelling) for name, value in values.items()}
    if config.wandb:
        environment |= _wandb(values, trial, scratch)
    environment |= trial.context.inputs.share_with_children(scratch)
    environment["PYTHONPATH"] = with_startup(environment.get("PYTHONPATH"))
    # `env PYTHONPATH=src python ...` would otherwise run without the copy of the code.
    for at in range(commands.program_at(words)):
        words[at] = re.sub(r"(?<=^PYTHONPATH=).*", lambda found: with_startup(found[0]), words[at])
    if trial.context.options.debug:  # Hydra would catch an exception
        environment |= {"SWEEP_DEBUG": "exceptions" if trial.context.options.debugger else "1", "HYDRA_FULL_ERROR": "1"}
    return Process(words, _folder(config, trial), environment, typing=trial.context.options.debug)


def _with_interpreter(words: list[str]) -> list[str]:
    at = commands.program_at(words)
    program = os.path.expanduser(words[at])
    if program in ("python", "python3"):
        head = [sys.executable]
    elif program.endswith((".py", ".sh")) and os.path.isabs(program) and not os.access(program, os.X_OK):
        head = [sys.executable if program.endswith(".py") else "bash", program]  # a copy loses its mode
    else:
        head = [program]
    return [*words[:at], *head, *words[at + 1 :]]


def _folder(config: Config, trial: Trial) -> Path:
    """On a node without the project, the copy of the code stands in for it."""
    if config.folder and os.path.isdir(config.folder):
        return Path(config.folder)
    return import_root(Path(config.script)) if config.script else trial.folder


def _torchrun(trial: Trial, port: int) -> dict[str, str]:
    rank, size = str(trial.rank), str(trial.world_size)
    alone = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    alone |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    return {name: os.environ.get(name, value) for name, value in alone.items()} | {
        "RANK": rank,
        "WORLD_SIZE": size,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "ROLE_NAME": "default",
        "MASTER_PORT": str(port),  # the group's own port is taken
        "TORCHELASTIC_RUN_ID": trial.id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _wandb(values: dict[str, Any], trial: Trial, scratch: Path) -> dict[str, str]:
    (file := scratch / "config.yaml").write_text(
        yaml.safe_dump({"wandb_version": 1, **{name: {"value": value} for name, value in values.items()}})
    )
    # Some libraries look for the package's metadata before they import it.
    (metadata := scratch / "site" / f"wandb-{WANDB_VERSION}.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: wandb\nVersion: {WANDB_VERSION}\n")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STANDIN), str(metadata.parent), os.environ.get("PYTHONPATH")])),
        "SWEEP_WANDB_VERSION": WANDB_VERSION,
        "WANDB_SWEEP_PARAM_PATH": str(file),
        "WANDB_SWEEP_ID": "sweep",
        "WANDB_RUN_ID": trial.id,
        "WANDB_MODE": "offline",  # for a program that reaches the real package after all
    }
