"""Writes the batch script that `sweep slurm` prints."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence

from orchestrator.cluster.slurm_time import parse_duration
from orchestrator.core.errors import SpecError
from orchestrator.core.values import is_within
from orchestrator.spec import written_secrets
from orchestrator.spec.settings import Resources
from orchestrator.spec.sweep import Spec

SAVE_MARGIN = 300  # seconds before the time limit, for trials to save
# These options would defeat the script. Each pattern maps to the reason.
REFUSED_OPTIONS = {
    r"--no-requeue": "the job goes on by requeueing itself",
    r"--array.*|-a.*": "a sweep has one driver. Ask for more nodes instead",
    r"--signal[= ](?!B:(SIG)?USR1\b).*": "the job pauses on B:USR1. Write --signal=B:USR1@SECONDS",
}
SCRIPT = """\
#!/bin/bash
{directives}

# Load any modules here. The sweep's files and its Python must be on a disk that every node sees.
cd {folder} || exit

# This starts Ray on every node and runs the sweep. On SIGUSR1, shortly before the time limit, the trials save and
# pause, and it calls `scontrol requeue`. The next job goes on from the store.
# With the argument `doctor`, it runs `sweep doctor` on the allocation instead.
exec {python} -m orchestrator.cluster.slurm_job "${{1:-run}}" {arguments}
"""


def script(spec: Spec, arguments: Sequence[str], options: Sequence[str]) -> str:
    """Return the batch script for a sweep.

    Args:
        arguments: The arguments of `sweep run`.
        options: The user's options for sbatch. They come last in the script, where they override ours.
    """
    _refuse_secrets(spec, arguments, options)
    user_options = _SbatchOptions(options)
    job_name = re.sub(r"[^\w.-]", "_", spec.settings.name)
    all_resources = (planned.first.resources for planned in spec.cells)
    largest_trial = max(all_resources, key=lambda resources: resources.workers * resources.cpus)
    directives = [
        f"--job-name={job_name}",
        "--requeue",
        "--open-mode=append",
        f"--signal=B:USR1@{_save_margin(user_options)}",
        *_memory_options(largest_trial, user_options),
        *_processor_options(largest_trial, user_options),
        *user_options.directives(),
    ]
    return SCRIPT.format(
        directives="\n".join(f"#SBATCH {directive}" for directive in directives),
        folder=shlex.quote(os.getcwd()),
        python=shlex.quote(sys.executable),
        arguments=shlex.join(arguments),
    )


def _refuse_secrets(spec: Spec, arguments: Sequence[str], options: Sequence[str]) -> None:
    """Raise SpecError if a word holds a secret, which would stand in the script and on the job's command line."""
    for word in (*arguments, *options):
        key, _, value = word.partition("=")
        redact = spec.document.redact
        is_webhook = is_within(key, "notify") and "://" in value
        if is_webhook or redact.data(word) != word or written_secrets.hide(key, value, redact) != value:
            raise SpecError(
                f"{redact(key)} holds a secret, which would stand in the script and on the job's command line. Write "
                "${env:NAME} in its place, in single quotes, and export NAME before sbatch, which hands it on."
            )


class _SbatchOptions:
    """The options that the user gave for sbatch. Making this raises SpecError for any that the script cannot hold."""

    def __init__(self, words: Sequence[str]) -> None:
        self._options: list[list[str]] = []  # each has a second word if its value was given apart
        for word in words:
            if word != "--":
                self._add_word(word)
        self._texts = [" ".join(option) for option in self._options]
        for text in self._texts:
            for pattern, reason in REFUSED_OPTIONS.items():
                if re.fullmatch(pattern, text):
                    raise SpecError(f"{text} cannot be given to sbatch here, since {reason}.")

    def _add_word(self, word: str) -> None:
        """Take a word as a new option, or as the value of the last one."""
        if not word.isprintable() or '"' in word or "\\" in word:
            raise SpecError(f"{word!r} cannot stand in an #SBATCH line. Give that option to sbatch itself.")
        if word.startswith("-"):
            self._options.append([word])
            return
        last_option = self._options[-1] if self._options else []
        last_lacks_value = len(last_option) == 1 and "=" not in last_option[0]
        if not last_lacks_value or "=" in word:
            raise SpecError(
                f"{word} is no option for sbatch. Put KEY=VALUE overrides before the first option, "
                "and write an option's own value as --option=VALUE."
            )
        last_option.append(word)

    def value(self, long_name: str, short_name: str = "") -> str | None:
        """Return the value of the last option with one of these names, or None. `long_name` is a regular expression.

        An option without a value gives an empty string.
        """
        name_pattern = rf"--(?:{long_name})(?:[= ]|$)"
        if short_name:
            name_pattern += f"|-{short_name} ?"
        for text in reversed(self._texts):
            match = re.fullmatch(rf"(?:{name_pattern})(?P<value>.*)", text)
            if match:
                return match["value"]
        return None

    def directives(self) -> list[str]:
        """Return each option as it stands in an #SBATCH line."""
        return [" ".join(_quote_for_sbatch(word) for word in option) for option in self._options]


def _quote_for_sbatch(word: str) -> str:
    return f'"{word}"' if re.search(r"[\s'#]", word) else word


def _save_margin(options: _SbatchOptions) -> int:
    """Return how many seconds before the time limit the trials should pause. It is at most a quarter of the limit."""
    time_limit = options.value("time", "t") or "0"
    seconds = parse_duration(time_limit)
    if seconds is None and time_limit.upper() not in ("UNLIMITED", "INFINITE"):
        raise SpecError(f"--time is {time_limit}, but sbatch takes minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    return min(SAVE_MARGIN, seconds // 4) if seconds else SAVE_MARGIN


def _memory_options(resources: Resources, options: _SbatchOptions) -> list[str]:
    """Return the option that asks for a trial's memory, if the spec names an amount and the user's options do not."""
    if not resources.memory or options.value(r"mem(?:-per-\w+)?"):
        return []
    mebibytes_per_cpu = math.ceil(resources.memory / 2**20 / math.ceil(resources.cpus))
    return [f"--mem-per-cpu={mebibytes_per_cpu}M"]


def _processor_options(resources: Resources, options: _SbatchOptions) -> list[str]:
    """Return options for the tasks, CPUs and GPUs of one trial, as far as the user's options leave those open.

    Without them, Slurm would give the job one CPU on each node. The options ask for a Slurm task for each worker, since
    `resources.cpus` and `resources.devices` are amounts for one worker. If the user has asked for GPUs, only CPUs to go
    with those are added. If the user has asked for CPUs, no tasks are added, since they could multiply that request.
    """
    user_set_cpus = options.value(r"cpus-per-\w+|mincpus|exclusive", "c") is not None
    user_set_tasks = bool(options.value(r"ntasks[\w-]*", "n"))
    generic_resources = options.value(r"gres|tres-per-\w+") or ""
    user_set_gpus = bool(options.value(r"gpus[\w-]*", "G")) or "gpu" in generic_resources
    if user_set_gpus:
        return [] if user_set_cpus else [f"--cpus-per-gpu={math.ceil(resources.cpus / resources.devices)}"]

    given_nodes = re.match(r"\d+", options.value("nodes", "N") or "")  # the lower end of a range
    min_nodes = max(int(given_nodes[0]), 1) if given_nodes else 1
    added = []
    if not user_set_cpus and not user_set_tasks:
        if given_nodes:
            added.append(f"--ntasks-per-node={math.ceil(resources.workers / min_nodes)}")
        else:
            added.append(f"--ntasks={resources.workers}")
    if not user_set_cpus:
        added.append(f"--cpus-per-task={math.ceil(resources.cpus)}")
    if resources.accelerator == "gpu":
        gpus_per_worker = math.ceil(resources.devices)
        if user_set_cpus and not user_set_tasks:
            # There is no task for each worker, so ask for the total. Slurm wants at least one GPU for each node.
            added.append(f"--gpus={max(gpus_per_worker * resources.workers, min_nodes)}")
        else:
            added.append(f"--gpus-per-task={gpus_per_worker}")
    return added
