"""The batch script that `sweep slurm` prints."""

import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from orchestrator.core.errors import SpecError
from orchestrator.spec.sweep import Spec

MARGIN = 300  # seconds before the time limit, for trials to save
# Options that would defeat the script, with the reason.
REFUSED = {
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
    for word in (word for word in words if word != "--"):
        if not word.isprintable() or {'"', "\\"} & set(word):
            raise SpecError(f"{word!r} cannot stand in an #SBATCH line. Give that option to sbatch itself.")
        if word.startswith("-"):
            found.append([word])
        elif found and len(found[-1]) == 1 and "=" not in found[-1][0] + word:
            found[-1].append(word)
        else:
            raise SpecError(
                f"{word} is no option for sbatch. Put KEY=VALUE overrides before the first option, "
                "and write an option's own value as --option=VALUE."
            )
    for option in map(" ".join, found):
        for pattern, why in REFUSED.items():
            if re.fullmatch(pattern, option):
                raise SpecError(f"{option} cannot be given to sbatch here, since {why}.")
    return found


def _value(given: list[list[str]], long: str, short: str = "") -> str | None:
    """Of the last option whose names match these patterns."""
    pattern = rf"(?:--(?:{long})(?:[= ]|$){f'|-{short} ?' * bool(short)})(.*)"
    values = [found[1] for option in given if (found := re.fullmatch(pattern, " ".join(option)))]
    return values[-1] if values else None


def _margin(given: list[list[str]]) -> int:
    time = _value(given, "time", "t") or "0"
    if (limit := seconds(time)) is None and time.upper() not in ("UNLIMITED", "INFINITE"):
        raise SpecError(f"--time is {time}, but sbatch takes minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    return min(MARGIN, limit // 4) if limit else MARGIN


def _missing_room(spec: Spec, given: list[list[str]]) -> Iterator[str]:
    """What the options leave open, sized for one trial. Slurm's own default is one CPU on each node."""
    asked = max((planned.first.resources for planned in spec.cells), key=lambda x: x.workers * x.cpus)
    has_cpus = _value(given, r"cpus-per-\w+|mincpus|exclusive", "c") is not None
    has_tasks, nodes = _value(given, r"ntasks[\w-]*", "n"), re.match(r"\d+", _value(given, "nodes", "N") or "")
    least_nodes = max(int(nodes[0]), 1) if nodes else 1
    if asked.memory and not _value(given, r"mem(?:-per-\w+)?"):
        yield f"--mem-per-cpu={math.ceil(asked.memory / 2**20 / math.ceil(asked.cpus))}M"
    if _value(given, r"gpus[\w-]*", "G") or "gpu" in (_value(given, r"gres|tres-per-\w+") or ""):
        yield from [] if has_cpus else [f"--cpus-per-gpu={math.ceil(asked.cpus / asked.devices)}"]
        return
    if not (has_cpus or has_tasks):
        yield f"--ntasks-per-node={math.ceil(asked.workers / least_nodes)}" if nodes else f"--ntasks={asked.workers}"
    if not has_cpus:
        yield f"--cpus-per-task={math.ceil(asked.cpus)}"
    if asked.accelerator == "gpu":
        each = math.ceil(asked.devices)
        total = max(each * asked.workers, least_nodes)
        yield f"--gpus={total}" if has_cpus and not has_tasks else f"--gpus-per-task={each}"


def script(spec: Spec, arguments: Sequence[str], options: Sequence[str]) -> str:
    """`arguments` are those of `sweep run`. The user's options come last, where they override ours."""
    given = _directives(options)
    name = re.sub(r"[^\w.-]", "_", spec.settings.name)
    lines = [f"--job-name={name}", "--requeue", "--open-mode=append", f"--signal=B:USR1@{_margin(given)}"]
    lines += _missing_room(spec, given)
    lines += [" ".join(f'"{x}"' if re.search(r"[\s'#]", x) else x for x in option) for option in given]
    return SCRIPT.format(
        directives="\n".join(f"#SBATCH {line}" for line in lines),
        folder=shlex.quote(os.getcwd()),
        python=shlex.quote(sys.executable),
        arguments=shlex.join(arguments),
    )
