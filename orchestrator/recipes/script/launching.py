"""Builds the command line, the folder and the environment that a trial's script starts with."""

import json
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

import yaml

from orchestrator.core.evaluation import WEIGHTS_PLACEHOLDER
from orchestrator.core.usercode import import_root
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture import saved_outputs
from orchestrator.recipes.script import arguments, commands
from orchestrator.recipes.script.checkpoints import CheckpointFolder
from orchestrator.recipes.script.config import CONFIG_PLACEHOLDER, Config
from orchestrator.recipes.script.config_files import trial_copy
from orchestrator.recipes.script.config_files.json_format import to_json
from orchestrator.recipes.script.events import EventReceiver
from orchestrator.recipes.script.launchers import wrap_launchers
from orchestrator.recipes.script.process import Process
from orchestrator.trial.inputs import with_startup
from orchestrator.trial.overlay import on_disk
from orchestrator.trial.trial import Trial

STANDIN_FOLDER = Path(__file__).with_name("standin")
WANDB_VERSION = "0.22.0"
TORCHRUN_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")
PYTHONPATH_ASSIGNMENT = re.compile(r"(?<=^PYTHONPATH=).*")  # matches the value


def free_port() -> int:
    """Return a port that is free at the address where the ranks meet."""
    address = os.environ.get("MASTER_ADDR", "127.0.0.1")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as probe:
        return int(probe.getsockname()[1])


def knows_checkpoint_folder(config: Config, trial: Trial) -> bool:
    """Tell whether the script seems to know of the checkpoint folder, from its arguments or from its code."""
    script_source = on_disk(config.script or "") or b""
    sources = [*trial.context.inputs.copy.values(), script_source]
    config_text = trial_copy.original(config.config, trial).text if config.config else ""
    is_in_arguments = "{trial.checkpoint}" in json.dumps([config.command, config.params, config.resume, config_text])
    return is_in_arguments or any(b"SWEEP_TRIAL_CHECKPOINT" in source for source in sources)


def start_script(
    config: Config, trial: Trial, *, folder: CheckpointFolder, scratch: Path, events: EventReceiver, port: int
) -> Process:
    """Start this rank's copy of the script.

    Args:
        scratch: A temporary folder that lasts as long as the script.
        port: Where the script's ranks meet, or 0 for a script that runs alone.
    """
    trial_values = placeholders.trial_values(trial) | {"checkpoint": str(folder.path)}
    resume_words = []
    if trial.checkpoint and config.resume:
        saved = {"saved": str(folder.newest_entry())}
        resume_words = [placeholders.fill_text(word, saved) for word in config.resume]
    variables = events.variables | {"SWEEP_SPARES": "" if folder.is_known_to_script else str(folder.spares)}
    if port:
        variables |= _torchrun_variables(trial, port)
    # With several workers, the ranks are those, and only rank 0's script is read.
    is_alone = trial.world_size == 1
    return _start(config, trial, trial_values, scratch, variables=variables, last_words=resume_words, is_alone=is_alone)


def start_evaluation(config: Config, trial: Trial, *, weights: Path, scratch: Path, events: EventReceiver) -> Process:
    """Start the command of an evaluation, with the folder of the weights in place of `{weights}`."""
    trial_values = placeholders.trial_values(trial) | {"checkpoint": str(weights)}
    command = [word.replace(WEIGHTS_PLACEHOLDER, "{trial.checkpoint}") for word in config.command]
    config = config.model_copy(update={"command": command})
    variables = events.variables | {"SWEEP_SPARES": ""}
    return _start(config, trial, trial_values, scratch, variables=variables, last_words=[], is_alone=True)


def _start(
    config: Config,
    trial: Trial,
    trial_values: dict[str, str],
    scratch: Path,
    *,
    variables: dict[str, str],
    last_words: list[str],
    is_alone: bool,
) -> Process:
    """Start a command with the trial's params, and with `trial_values` for its placeholders.

    Args:
        variables: These are added to its environment.
        last_words: These follow the command and its params.
        is_alone: No other worker runs the command, so any further ranks are those of a launcher in it.
    """
    if config.config:
        trial_values["config"] = str(trial_copy.location(config.config, scratch))
        _write_config_file(config, config.config, trial, trial_values, scratch)
    params = placeholders.fill_params(config.params, trial_values)
    if config.wandb:
        params = arguments.whole_floats_as_ints(params)
    values = arguments.named(params, config.arguments.groups, config.spelling)
    params_file = scratch / "params.json"
    params_file.write_text(_params_as_json(config, params, values))

    command = [*config.command, CONFIG_PLACEHOLDER] if config.config and not config.places_config else config.command
    words = [placeholders.fill_text(word, trial_values) for word in command]
    words = _with_interpreter(words)
    words = arguments.insert_params(words, values, params_file, config.arguments.style, config.spelling)
    words += [placeholders.fill_text(word, trial_values) for word in last_words]
    words = _with_startup_in_pythonpath(words)

    environment = _base_environment(trial_values, params_file)
    if words[commands.program_index(words)] != sys.executable:
        environment["PATH"] = wrap_launchers(environment["PATH"], scratch)
    environment |= variables
    environment |= saved_outputs.mlflow_variables(scratch / "mlruns", config.metrics.sources)
    if "env" in config.styles:
        environment |= _param_variables(values, config.spelling)
    if config.wandb:
        environment |= _prepare_wandb_standin(_wandb_config(config, params), trial.id, scratch)
    environment |= trial.context.inputs.share_with_children(scratch)
    environment["PYTHONPATH"] = with_startup(environment.get("PYTHONPATH"))
    options = trial.context.options
    if options.debug:
        environment["SWEEP_DEBUG"] = "exceptions" if options.debugger else "1"
        environment["HYDRA_FULL_ERROR"] = "1"  # Hydra would otherwise catch an exception
    return Process(
        words,
        _working_folder(config, trial),
        environment,
        script=config.script,
        interactive=options.debug,
        secrets=trial.context.secrets,
        separates_ranks=is_alone,
    )


def _write_config_file(config: Config, path: str, trial: Trial, trial_values: dict[str, str], scratch: Path) -> None:
    """Write this rank's copy of the config file at `path`, with the trial's values in it."""
    file = trial_copy.original(path, trial)
    text = file.for_trial(config.params, trial_values)
    trial_copy.write(path, text, trial, _working_folder(config, trial), scratch)
    if trial.rank == 0:
        trial_copy.keep_in_store(file, trial)


def _params_as_json(config: Config, params: dict[str, Any], named_values: dict[str, Any]) -> str:
    """Return the params as a JSON object: under their dotted names for W&B, and otherwise nested."""
    if config.wandb:
        return to_json(named_values)
    return to_json(params if config.arguments.nulls else arguments.without_nulls(params))


def _with_interpreter(words: list[str]) -> list[str]:
    """Return the command with `python` replaced by this interpreter's path.

    If the program is a `.py` or `.sh` file that is not executable, Python or bash is put before it.
    """
    index = commands.program_index(words)
    program = os.path.expanduser(words[index])
    if program in ("python", "python3"):
        program_words = [sys.executable]
    elif program.endswith((".py", ".sh")) and os.path.isabs(program) and not os.access(program, os.X_OK):
        interpreter = sys.executable if program.endswith(".py") else "bash"  # a copy of a script loses its mode
        program_words = [interpreter, program]
    else:
        program_words = [program]
    return [*words[:index], *program_words, *words[index + 1 :]]


def _with_startup_in_pythonpath(words: list[str]) -> list[str]:
    """Return the command with our start-up folder added to an `env PYTHONPATH=...` at its front.

    Without that folder, the script would not run from the sweep's copy of the code.
    """
    index = commands.program_index(words)
    assignments = [PYTHONPATH_ASSIGNMENT.sub(lambda match: with_startup(match[0]), word) for word in words[:index]]
    return [*assignments, *words[index:]]


def _working_folder(config: Config, trial: Trial) -> Path:
    """Return the folder that the script runs in, which as a rule is `config.folder`.

    On a node that lacks that folder, it is the root of the script's code, or the trial's folder if there is no script.
    """
    if config.folder and os.path.isdir(config.folder):
        return Path(config.folder)
    return import_root(Path(config.script)) if config.script else trial.folder


def _base_environment(trial_values: dict[str, str], params_file: Path) -> dict[str, str]:
    """Return the worker's environment without its own torchrun variables, and with those that every script gets."""
    environment = {name: value for name, value in os.environ.items() if not TORCHRUN_VARIABLE.fullmatch(name)}
    environment |= {f"SWEEP_TRIAL_{name.upper()}": value for name, value in trial_values.items()}
    environment |= {"PATH": commands.search_path(), "PYTHONUNBUFFERED": "1", "SWEEP_PARAMS_FILE": str(params_file)}
    return environment


def _param_variables(values: dict[str, Any], spelling: arguments.Spelling) -> dict[str, str]:
    return {arguments.variable_name(name): arguments.value_text(value, spelling) for name, value in values.items()}


def _torchrun_variables(trial: Trial, port: int) -> dict[str, str]:
    """Return the variables that torchrun would set for this rank. Those about the node keep the worker's values."""
    rank = str(trial.rank)
    world_size = str(trial.world_size)
    single_node_defaults = {
        "LOCAL_RANK": rank,
        "LOCAL_WORLD_SIZE": world_size,
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    node_variables = {name: os.environ.get(name, default) for name, default in single_node_defaults.items()}
    return node_variables | {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "ROLE_NAME": "default",
        "MASTER_PORT": str(port),  # the worker group's own port is taken
        "TORCHELASTIC_RUN_ID": trial.id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _wandb_config(config: Config, params: dict[str, Any]) -> dict[str, Any]:
    """Return the swept values for `wandb.config`, in which each nested param is a mapping unless the spec says not."""
    groups = config.arguments.groups if config.arguments.dotted else list(params)
    return arguments.named(params, groups, config.spelling)


def _prepare_wandb_standin(values: dict[str, Any], trial_id: str, scratch: Path) -> dict[str, str]:
    """Write the files that W&B's agent would, and return the variables that make `import wandb` find the stand-in.

    The stand-in is our offline imitation of the wandb package, in the folder `standin`.
    """
    config_file = scratch / "config.yaml"
    entries = {name: {"value": value} for name, value in values.items()}
    config_file.write_text(yaml.safe_dump({"wandb_version": 1, **entries}))
    json_file = scratch / "config.json"  # for the stand-in, which may run where there is no YAML reader
    json_file.write_text(json.dumps(values))

    # Some libraries look for the package's metadata before they import it.
    site_folder = scratch / "site"
    metadata_folder = site_folder / f"wandb-{WANDB_VERSION}.dist-info"
    metadata_folder.mkdir(parents=True)
    (metadata_folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: wandb\nVersion: {WANDB_VERSION}\n")

    python_path = [str(STANDIN_FOLDER), str(site_folder)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    return {
        "PYTHONPATH": os.pathsep.join(python_path),
        "SWEEP_WANDB_VERSION": WANDB_VERSION,
        "SWEEP_WANDB_CONFIG": str(json_file),
        "WANDB_SWEEP_PARAM_PATH": str(config_file),
        "WANDB_SWEEP_ID": "sweep",
        "WANDB_RUN_ID": trial_id,
        "WANDB_MODE": "offline",  # for a program that reaches the real package after all
    }
