"""Reads the directions that a file's `create_study` states, without running the file."""

from pathlib import Path

from orchestrator.core.errors import SpecError
from orchestrator.importers.optuna.program import Findings, ProgramWalker, makes_study
from orchestrator.importers.optuna.walk.modules import Sources
from orchestrator.importers.optuna.walk.values import Call, External, TooLong

DIRECTIONS = ("minimize", "maximize")


def stated_directions(file: Path) -> list[str] | None:
    """Return the direction of each objective of the file's study, or None if it has no study that states any.

    Raises SpecError if they are stated in a way that cannot be worked out.
    """
    sources = Sources(file)
    if not makes_study(sources.tree(file)):
        return None
    walker = ProgramWalker(sources, name="", decisions={})
    try:
        walker.walk_file()
    except (TooLong, RecursionError):
        raise SpecError("The file is too long to follow up to its create_study.", file) from None
    return directions_of(walker.findings, sources)


def directions_of(findings: Findings, sources: Sources) -> list[str] | None:
    """Return the directions that a walk has found. See `stated_directions`."""
    if not findings.studies:
        if makes_study(sources.tree(sources.entry_file)):
            raise SpecError("The direction of create_study cannot be worked out.", sources.entry_file)
        return None
    created = [study for study in findings.studies if study.short_name == "create_study"]
    if not created:
        raise SpecError("The direction is in the storage that load_study opens.", findings.studies[0].call.place)
    stated = [_directions_in(study.call) for study in created]
    if any(directions != stated[0] for directions in stated):
        raise SpecError("The file's studies have different directions.", findings.studies[-1].call.place)
    return stated[0]


def _directions_in(create_study: Call) -> list[str] | None:
    single = create_study.keywords.get("direction")
    written = create_study.get("directions") if single is None else [single]
    if written is None:
        return None
    directions = [_direction(value) for value in written] if isinstance(written, list | tuple) else []
    if not directions or not set(directions) <= set(DIRECTIONS):
        raise SpecError("The direction of create_study cannot be worked out.", create_study.place)
    return directions


def _direction(value: object) -> str:
    """Return a direction that is written as a text or as a StudyDirection, or "" for any other value."""
    if isinstance(value, External):
        return value.name.rpartition("StudyDirection.")[2].lower()
    return value.lower() if isinstance(value, str) else ""
