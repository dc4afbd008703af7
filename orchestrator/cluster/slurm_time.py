"""Reads durations as Slurm writes them."""

import re

_DURATION = re.compile(r"(?:(?P<days>\d+)-)?(?P<clock>\d+(?::\d+){0,2})")
SECONDS_PER_DAY = 86400


def parse_duration(text: str) -> int | None:
    """Return the seconds in M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, and None for anything else, such as UNLIMITED."""
    match = _DURATION.fullmatch(text.strip())
    if not match:
        return None
    numbers = [int(number) for number in match["clock"].split(":")]
    begins_with_hours = bool(match["days"]) or len(numbers) == 3
    units = (3600, 60, 1) if begins_with_hours else (60, 1)
    clock_seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(match["days"] or 0) * SECONDS_PER_DAY + clock_seconds
