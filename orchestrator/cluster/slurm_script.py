"""The batch script that `sweep slurm` prints."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence

from orchestrator.core.errors import SpecError
from orchestrator.spec.sweep import Spec

MARGIN = 300  # seconds before the time limit, for trials to save
SIZING = re.compile(r"--(nodes|ntasks|cpus-|mincpus|gpus|gres|tres-|exclusive|nodelist)|-[NncGw]")
SCRIPT = """\
#!/bin/bash
{directives}

# Load any modules here. The sweep's files and its Python must be on a disk that every node sees.
cd {folder} || exit

# This starts Ray on every node and runs the sweep. On SIGUSR1, shortly before the time limit, the trials save and
# pause, and it calls `scontrol requeue`. The next job goes on from the store.
exec {command}
"""


def seconds(time: str) -> int | None:
    """Of Slurm's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for anything else, such as UNLIMITED."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time.strip())):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _directives(words: Sequence[str]) -> list[list[str]]:
    """Each option with its value, if that is a word of its own."""
    found: list[list[str]] = []
    for word in words:
        if not word.isprintable() or {'"', "\\"} & set(word):
            raise SpecError(f"{word!r} cannot stand in an #SBATCH line. Give that option to sbatch itself.")
        if word.startswith("-"):
            found.append([word])
        elif len(found[-1]) == 1 and "=" not in found[-1][0]:
            found[-1].append(word)
        else:
            raise SpecError(f"{word} is no option for sbatch. Put KEY=VALUE overrides before the first option.")
    return found


def _margin(given: list[list[str]]) -> int:
    times = [found[1] for x in given if (found := re.fullmatch(r"(?:--time[= ]|-t ?)(.*)", " ".join(x)))]
    limit = seconds(times[-1]) if times else None
    return min(MARGIN, limit // 4) if limit else MARGIN


def _room_for_one_trial(spec: Spec) -> list[str]:
    asked = max((planned.first.resources for planned in spec.cells), key=lambda x: x.workers * x.cpus)
    gpus = [f"--gpus-per-task={math.ceil(asked.devices)}"] * (asked.accelerator == "gpu")
    memory = [f"--mem-per-cpu={math.ceil(asked.memory / 2**20 / math.ceil(asked.cpus))}M"] if asked.memory else []
    return [f"--ntasks={asked.workers}", f"--cpus-per-task={math.ceil(asked.cpus)}", *gpus, *memory]


def script(spec: Spec, arguments: Sequence[str], options: Sequence[str]) -> str:
    """`arguments` are those of `sweep run`. The user's options come last, where they override ours."""
    given = _directives(options)
    name = re.sub(r"[^\w.-]", "_", spec.settings.name)
    own = [f"--job-name={name}", "--requeue", "--open-mode=append", f"--signal=B:USR1@{_margin(given)}"]
    if not any(SIZING.match(option[0]) for option in given):
        own += [x for x in _room_for_one_trial(spec) if not (x.startswith("--mem") and "--mem" in " ".join(options))]
    lines = [*own, *(" ".join(f'"{x}"' if re.search(r"[\s'#]", x) else x for x in option) for option in given)]
    command = shlex.join([sys.executable, "-m", "orchestrator.cluster.slurm_job", *arguments])
    directives = "\n".join(f"#SBATCH {line}" for line in lines)
    return SCRIPT.format(directives=directives, folder=shlex.quote(os.getcwd()), command=command)
