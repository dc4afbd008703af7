"""Tells whether a stored sweep belongs to a spec, so that two specs with one file name never share a sweep.

A sweep without a `name` is named by the stem of its spec's file, and many projects have a `sweep.yaml`. So each run
records its "owner", which says where that file was. Where the places differ, the project may have moved, or have been
uploaded again for a Ray job, and the sweep's stored spec and trials decide. They also decide where another folder has
taken the recorded one's place. A spec that sets `name` is never checked.
"""

import contextlib
import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from orchestrator.core.errors import SpecError, StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.values import flatten
from orchestrator.search.stored_trials import stored_configurations
from orchestrator.spec import writing
from orchestrator.spec.document import Document
from orchestrator.spec.merging import read_document
from orchestrator.spec.project_folder import project_folder
from orchestrator.spec.reading import display
from orchestrator.spec.settings import Settings, inside_job
from orchestrator.spec.sweep import Spec
from orchestrator.store.sweeps import SweepStore

CODE_KEYS = ("function", "script")  # in a trial's stored configuration, these hold the absolute path of its code


class Owner(TypedDict, total=False):
    """Where the spec of a run was. A spec that came from no file has only `host`, `named_by` and `project`."""

    host: str
    named_by: str  # "name" if the spec set one, and otherwise "file"
    project: str  # the folder within which the store names the files that it keeps
    path: str
    from_store: str  # the path relative to the store, where both are folders of one tree and so may move together
    in_job: str  # the path relative to a Ray job's working folder, which is a temporary copy of the project
    inode: str  # of the spec's folder, which keeps it when it is renamed


class Verdict(NamedTuple):
    """Whether a sweep is a spec's own. With neither field set, it certainly is."""

    foreign: str = ""  # why it is another spec's, worded to follow "the sweep at ADDRESS"
    is_doubtful: bool = False  # it looks like the spec's own, but nothing proves that


def owner_of(spec: Spec) -> dict[str, str]:
    """Return the owner that a run of this spec records."""
    owner = _owner(spec.document, spec.settings.store_location)
    owner["project"] = project_folder(spec)
    return cast(dict[str, str], owner)


def has_moved(spec: Spec, history: History) -> bool:
    """Tell whether the latest run recorded another place than this spec's, so that even an idle run is recorded.

    Each Ray job has a folder of its own, which is no move.
    """
    recorded = history.runs[-1].owner if history.runs else {}
    owner = _owner(spec.document, spec.settings.store_location)
    if "path" not in recorded or "path" not in owner or "in_job" in owner:
        return False
    return not _is_in_place(cast(Owner, recorded), owner)


def own_store(document: Document, settings: Settings, load: Callable[[], Spec], to_delete: bool = False) -> SweepStore:
    """Return the store of a spec's sweep. Raises SpecError if the sweep that is stored there is another spec's.

    Args:
        load: Gives the validated spec. It is called only if the spec is not where the sweep's runs have recorded it.
        to_delete: Also refuse a sweep that is only likely to be the spec's own.
    """
    store = SweepStore(settings.store_location, settings.name)
    if not _is_named_by_file(document):
        return store
    try:
        verdict = _judge(document, store.location, store.reader().read(), load)
    except StoreDamaged:  # a command that needs the ledger reports this, and `sweep repair` must get through
        verdict = Verdict(is_doubtful=True)
    _refuse_if_foreign(verdict, document, store)
    if to_delete and verdict.is_doubtful:
        raise SpecError(
            f"nothing shows that the sweep at {store.address} is this spec's, and not that of another {store.name} "
            f"file. Nothing was deleted. To delete from it anyway, give {store.address} in place of the spec.",
            document.origin,
        )
    return store


def require_owner(spec: Spec, store: SweepStore, history: History) -> None:
    """Raise SpecError if a sweep whose history has been read already is another spec's."""
    if _is_named_by_file(spec.document):
        _refuse_if_foreign(_judge(spec.document, store.location, history, lambda: spec), spec.document, store)


def _refuse_if_foreign(verdict: Verdict, document: Document, store: SweepStore) -> None:
    if verdict.foreign:
        raise SpecError(
            f"the sweep at {store.address} {verdict.foreign}. A sweep is named by its spec's file, so set `name` in "
            f"this spec to give it one of its own. If it is meant to be the same sweep, set `name: {store.name}`.",
            document.origin,
        )


def _is_named_by_file(document: Document) -> bool:
    return document.path is not None and "name" not in document.settings


def _owner(document: Document, store_location: str) -> Owner:
    """Return the description of where a spec's file is now."""
    owner = Owner(host=platform.node(), named_by="file" if _is_named_by_file(document) else "name")
    path = document.path
    if path is None:
        return owner
    owner["path"] = str(path)
    if inside_job() and path.is_relative_to(Path.cwd()):
        owner["in_job"] = str(path.relative_to(Path.cwd()))
        return owner
    if path.parent.is_dir():
        owner["inode"] = str(path.parent.stat().st_ino)
    if "://" not in store_location:
        store_folder = os.path.realpath(store_location)
        if os.path.commonpath([store_folder, path]) != os.sep:
            owner["from_store"] = os.path.relpath(path, store_folder)
    return owner


def _recorded_owners(history: History) -> list[Owner]:
    """Return the owners that count, in order: the last that was named by its file, and those with a `name` since."""
    owners: list[Owner] = []
    for run in history.runs:
        if run.owner.get("named_by") == "file":
            owners.clear()
        if "path" in run.owner:
            owners.append(cast(Owner, run.owner))
    return owners


def _judge(document: Document, store_location: str, history: History, load: Callable[[], Spec]) -> Verdict:
    """Decide whose sweep this is: by where its specs were if that settles it, and otherwise by what they ran."""
    if not history.runs:
        return Verdict()
    owner = _owner(document, store_location)
    recorded = _recorded_owners(history)
    if any(_is_in_place(earlier, owner) for earlier in recorded):
        return Verdict()
    for earlier in recorded:
        other_file = _other_file(earlier, owner, store_location)
        if other_file and _still_owns(other_file, earlier, owner, history):
            return Verdict(foreign=f"belongs to {display(other_file)}")

    try:
        spec = load()
    except SpecError:  # its code or data may be gone, so only what is written can be compared
        spec = None
    if spec and stored_configurations(spec, history):
        return Verdict()
    if not recorded:
        return _judge_without_owner(document, store_location, history, spec)
    earlier = recorded[-1]
    if _has_same_path(earlier, owner):
        return _judge_in_another_folder(document, earlier, history, spec)
    if _may_be_one_project(earlier, owner):
        is_related = _runs_the_same_program(history.runs[-1].spec, writing.merged(document))
    else:
        is_related = spec is None or _shares_an_input(spec, history)
    if is_related:
        return Verdict(is_doubtful=True)
    return Verdict(foreign=f"was run by {earlier['path']} on {earlier['host']}, and has no trial of this spec")


def _is_in_place(recorded: Owner, owner: Owner) -> bool:
    """Tell whether a spec has the recorded path, and no other folder has taken the place of the recorded one."""
    return _has_same_path(recorded, owner) and not _is_another_folder(recorded, owner)


def _is_another_folder(recorded: Owner, owner: Owner) -> bool:
    """Tell whether a spec's folder is known not to be the recorded one, as after a new checkout.

    A folder that holds the store has brought the sweep along, and so is never another.
    """
    if recorded["host"] != owner["host"] or "inode" not in recorded or "inode" not in owner:
        return False
    holds_store = "from_store" in owner and set(Path(owner["from_store"]).parent.parts) <= {os.pardir}
    return recorded["inode"] != owner["inode"] and not holds_store


def _still_owns(file: Path, recorded: Owner, owner: Owner, history: History) -> bool:
    """Tell whether the file at the recorded path keeps its sweep against a spec that lies elsewhere.

    In a folder that has replaced the recorded one, it must run the stored program. Even then it gives way to the spec
    in the recorded folder itself, which has been renamed.
    """
    inode = recorded.get("inode")
    if not inode or recorded["host"] != owner["host"] or inode == _inode_of(file.parent):
        return True
    if inode == owner.get("inode"):
        return False
    try:
        return _runs_the_same_program(history.runs[-1].spec, writing.merged(read_document(file)))
    except SpecError:  # it may be in the middle of an edit
        return True


def _judge_in_another_folder(document: Document, recorded: Owner, history: History, spec: Spec | None) -> Verdict:
    """Judge a spec that has no stored trial, and whose folder has taken the place of the recorded one."""
    assert document.path
    renamed_file = _renamed_file(document.path, recorded["inode"])
    if renamed_file:
        return Verdict(foreign=f"belongs to {display(renamed_file)}")
    runs_the_same_program = _runs_the_same_program(history.runs[-1].spec, writing.merged(document))
    if runs_the_same_program or (spec and _shares_an_input(spec, history)):
        return Verdict(is_doubtful=True)
    return Verdict(foreign="was run from a folder that this one has replaced, and has nothing in common with this spec")


def _renamed_file(path: Path, inode: str) -> Path | None:
    """Return the file of this name in the folder with this inode, if that folder lies beside the file's own."""
    with contextlib.suppress(OSError):
        for folder in path.parent.parent.iterdir():
            if _inode_of(folder) == inode and os.path.isfile(folder / path.name):
                return folder / path.name
    return None


def _inode_of(folder: Path) -> str | None:
    try:
        return str(folder.stat().st_ino)
    except OSError:
        return None


def _has_same_path(recorded: Owner, owner: Owner) -> bool:
    """Tell whether a spec has the recorded path, either on this machine or as seen from the store."""
    if "from_store" in owner and recorded.get("from_store") == owner["from_store"]:
        return True
    return recorded["host"] == owner["host"] and recorded["path"] == owner["path"]


def _other_file(recorded: Owner, owner: Owner, store_location: str) -> Path | None:
    """Return the recorded spec's file if it still exists and is not the present spec's, and otherwise None.

    A job runs a copy of its project. So neither its own folder nor the original is another spec's, and only another
    file in the same copy is.
    """
    places = []
    if "in_job" in recorded:
        places.append(Path.cwd() / recorded["in_job"])
    elif "in_job" not in owner:
        if "from_store" in recorded and "://" not in store_location:
            places.append(Path(os.path.realpath(store_location), recorded["from_store"]))
        if recorded["host"] == owner["host"]:
            places.append(Path(recorded["path"]))
    for place in places:
        if os.path.isfile(place) and not os.path.samefile(place, owner["path"]):
            return place.resolve()
    return None


def _may_be_one_project(recorded: Owner, owner: Owner) -> bool:
    """Tell whether two places fit a project that was uploaded for a job, checked out elsewhere, moved or renamed."""
    if "in_job" in recorded or "in_job" in owner:
        return True
    has_same_folder_name = Path(recorded["path"]).parent.name == Path(owner["path"]).parent.name
    is_renamed_folder = recorded["host"] == owner["host"] and recorded.get("inode") == owner.get("inode")
    return has_same_folder_name or is_renamed_folder


def _judge_without_owner(document: Document, store_location: str, history: History, spec: Spec | None) -> Verdict:
    """Judge a sweep whose runs recorded no file, and which has no trial of this spec, by where its trials' code was."""
    assert document.path
    stored_code = _stored_code(history)
    if spec and any(Path(file.location) in stored_code for file in spec.cells[0].first.inputs.values()):
        return Verdict()
    holds_its_store = Path(os.path.realpath(store_location)).is_relative_to(document.path.parent)
    for code in stored_code:
        other_file = code.parent / document.path.name
        if not holds_its_store and not inside_job() and os.path.isfile(other_file):
            if other_file.resolve() == document.path:
                return Verdict()
            return Verdict(foreign=f"belongs to {display(other_file)}")
    if holds_its_store or _runs_the_same_program(history.runs[-1].spec, writing.merged(document)):
        return Verdict(is_doubtful=True)
    return Verdict(foreign="ran another program, and has no trial of this spec")


def _stored_code(history: History) -> set[Path]:
    """Return the local files that the latest run's trials had as their function or their script."""
    values = {str(record.config.get(key)) for record in history.members for key in CODE_KEYS}
    return {Path(value.partition(":")[0]) for value in values if os.path.isabs(value)}


def _runs_the_same_program(stored: Mapping[str, Any], written: Mapping[str, Any]) -> bool:
    """Tell whether two merged specs have the same recipe and entry point, and a param in common if both have params."""
    if stored.get("recipe") != written.get("recipe") or _entry_point(stored) != _entry_point(written):
        return False
    stored_params = _param_names(stored)
    written_params = _param_names(written)
    return not stored_params or not written_params or not stored_params.isdisjoint(written_params)


def _entry_point(spec: Mapping[str, Any]) -> str:
    """Return the function or the script that a merged spec runs, without its folder, or "" for a built-in recipe."""
    command = spec.get("command") or []
    words = command if isinstance(command, list) else str(command).split()
    scripts = [word for word in map(str, words) if word.endswith((".py", ".sh"))]
    entry = spec.get("function") or spec.get("script") or next(iter(scripts + words), "")
    return os.path.basename(str(entry))


def _param_names(spec: Mapping[str, Any]) -> set[str]:
    """Return the top-level names under `params` that a merged spec sets or varies."""
    keys = [*flatten({"params": spec.get("params", {})}), *spec.get("space", {})]
    return {key.split(".")[1] for key in keys if key.startswith("params.")}


def _shares_an_input(spec: Spec, history: History) -> bool:
    """Tell whether a stored trial read a file that the spec's trials read. Without files, the programs are compared."""
    identities = {file.identity for file in spec.cells[0].first.inputs.values() if file.content}
    if not identities:
        return _runs_the_same_program(history.runs[-1].spec, writing.merged(spec.document))
    return any(not identities.isdisjoint(record.inputs.values()) for record in history.trials.values())
