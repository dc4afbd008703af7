"""Points each path in a trial's configuration at the right content, on whatever node the trial runs.

The right content is that from which the trial's id was computed. An input that this node lacks, or has with other
content, is fetched and so relocated to another path. The run's copy of the code holds the user's files as they were
when the run began, and the overlay makes Python read that copy in place of the disk.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.assignment import Assignment, InputFile, single_files
from orchestrator.core.errors import InputChanged
from orchestrator.core.redaction import secrets_among
from orchestrator.core.usercode import CONFIG_KEY, code_root
from orchestrator.core.values import digest
from orchestrator.recipes import registry
from orchestrator.recipes.script.config_files import config_file
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.cache import ROOT as CACHE_ROOT
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import machine_cache
from orchestrator.trial.audit import ASKED
from orchestrator.trial.dependencies.named import accesses_in_config
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.dependencies.recorder import ReadRecorder
from orchestrator.trial.dependencies.recording import Recording
from orchestrator.trial.dependencies.relevance import IgnoredFolders
from orchestrator.trial.inputs import InputGuard, has_content, path_stamp
from orchestrator.trial.reads import Access, Reads

KEY_DIGEST_LENGTH = 32
Relocations = Mapping[str, str]  # where an input lies on this node, by the location that the spec gives it


class LocalInputs(NamedTuple):
    """A trial's inputs as this node has them."""

    config: dict[str, Any]  # with the paths of this node
    guard: InputGuard  # notices if one of the files changes


def localize(assignment: Assignment, cache: SharedCache, code_copy: dict[str, bytes], reads: Reads) -> LocalInputs:
    """Fetch the inputs that this node lacks, and return the configuration and the guard for where they now lie.

    `code_copy` is the run's copy of the code. Raises InputChanged if an input's content is nowhere to be had.
    """
    relocations = _fetch_missing(assignment, cache, code_copy)
    guard = _build_guard(assignment, relocations, code_copy, reads)
    config = assignment.task.config
    if relocations:
        config = _relocate_paths(config, relocations)
    for key, input_file in assignment.task.files.items():
        if key.startswith("params.") and input_file.location in relocations:  # these are a needed sweep's weights
            config = _replace_under(config, key.split("."), input_file.location, relocations[input_file.location])
    is_own_code = registry.load(assignment.task.recipe).takes_params
    if is_own_code or any(input_file.is_code for input_file in assignment.task.files.values()):
        guard.recording = _start_recording(assignment, config, guard, relocations, is_own_code)
    return LocalInputs(config=config, guard=guard)


def _start_recording(
    assignment: Assignment, config: dict[str, Any], guard: InputGuard, relocations: Relocations, is_own_code: bool
) -> Recording:
    """Begin to record what a trial of the user's code reads, beside the files that count in its id."""
    storage = assignment.storage
    folder = config.get("folder") or assignment.environment.folder
    place = Place(
        root=guard.root or os.path.realpath(folder),
        folder=os.path.realpath(folder if os.path.isdir(folder) else guard.root),
        store=os.path.realpath(storage.store),
    )
    input_paths = [path for input_file in single_files(assignment.task.files).values() for path, _ in input_file.parts]
    paths_in_id = {*guard.code_by_real_path, *input_paths, *relocations.values()}
    script_config = config_file.among(assignment.task.files, config.get(CONFIG_KEY)) if "command" in config else None
    if script_config:
        paths_in_id.add(config[CONFIG_KEY])
    own_parts_of_store = [
        f"{store}/{name}" for store in {storage.store, place.store} for name in (storage.sweep, CACHE_ROOT)
    ]
    cache_folders = [os.path.expanduser(storage.cache_folder)] if storage.cache_folder else []
    variables = {**os.environ, **assignment.environment.variables}
    new_recorder = functools.partial(
        ReadRecorder,
        place,
        ignored=IgnoredFolders(place, variables, [*own_parts_of_store, *cache_folders]),
        in_id=paths_in_id,
        copy=guard.copy,
        variables=variables,
        secrets=secrets_among(assignment.environment.variables) | assignment.environment.secrets,
    )
    named: list[Access] = []
    if is_own_code:
        named += accesses_in_config(config, place.folder)
        named += [Access(kind=ASKED, subject=name, detail="") for name in assignment.environment.variables]
    if script_config:
        named += accesses_in_config({"params": script_config.untouched_texts(config.get("params", {}))}, place.folder)
    return Recording(new_recorder, guard.reads, named, list(config.get("params", ())) if is_own_code else None)


def _fetch_missing(assignment: Assignment, cache: SharedCache, code_copy: Mapping[str, bytes]) -> Relocations:
    """Fetch each input that this node does not have at its own path, from S3 or from the driver's upload.

    Return the new path of each fetched input. Raises InputChanged if one is missing or changed and was not uploaded.
    """
    relocations = {}
    for key, input_file in single_files(assignment.task.files).items():
        location = input_file.location
        if location.startswith("s3://"):
            relocations[location] = str(_download_from_s3(input_file))
            continue
        upload_entry, name = assignment.environment.uploads.get(key, ("", ""))
        is_in_code_copy = input_file.is_code and location in code_copy
        if is_in_code_copy and (not upload_entry or os.path.exists(location)):  # the overlay serves it at its own path
            continue
        if not location or has_content(location, input_file.content, path_stamp(location)):
            continue
        uploaded_folder = cache.find(upload_entry) if upload_entry else None
        if not uploaded_folder:
            raise InputChanged(location)
        relocations[location] = str(uploaded_folder / name)
    return relocations


def _download_from_s3(input_file: InputFile) -> Path:
    """Return a local copy of a file or a folder on S3, which all workers of this machine share."""
    from orchestrator.store.backends.s3 import S3Files

    source = S3Files(input_file.location, patience=LONGEST_OUTAGE)
    name = input_file.location.rstrip("/").rpartition("/")[2]

    def download(folder: Path) -> None:
        is_single_object = "" in source.etags()
        if is_single_object:
            source.fetch("", folder / name)
        else:
            source.download("", folder / name)

    node_cache = SharedCache(open_files(str(machine_cache())))
    return node_cache.entry(f"s3-{digest([input_file.content, name], KEY_DIGEST_LENGTH)}", download) / name


def _build_guard(
    assignment: Assignment, relocations: Relocations, code_copy: dict[str, bytes], reads: Reads
) -> InputGuard:
    """Return the guard on the trial's files, at the paths that they have on this node."""
    files = assignment.task.files
    local_paths = {key: relocations.get(file.location, file.location) for key, file in files.items()}
    root = code_root(local_paths, assignment.task.config.get("folder"))
    code_digests: dict[str, str] = {}
    data_digests: dict[str, str] = {}
    for key, input_file in single_files(files).items():
        if input_file.is_program(key):
            code_digests.update(input_file.parts)
        else:
            data_digests.update(input_file.parts)

    for old_path, new_path in relocations.items():
        data_digests.pop(old_path, None)
        if old_path in code_digests and old_path.endswith(".py"):  # the modules around it have come along
            moved = _paths_moved_along(old_path, new_path, [*code_copy, *code_digests])
            code_copy = code_copy | {moved[path]: source for path, source in code_copy.items() if path in moved}
            code_digests = {moved.get(path, path): content for path, content in code_digests.items()}
    if assignment.environment.uploads:  # on another node, a file that is not there cannot be misread
        code_digests = {
            path: content for path, content in code_digests.items() if path not in relocations and os.path.exists(path)
        }
    is_python = any(input_file.is_code for input_file in files.values())
    return InputGuard(code_digests, data_digests, code_copy, root, assignment.storage.store, reads, is_python)


def _paths_moved_along(old_module: str, new_module: str, paths: Sequence[str]) -> dict[str, str]:
    """Return the new path of each of `paths` that has moved together with a relocated module, by its old path.

    Those are the paths under the module's import root, since the driver uploads the modules there together.
    """
    within_root = os.path.relpath(new_module, code_root({"": new_module}, None))
    old_root = old_module[: -len(within_root)]
    new_root = new_module[: -len(within_root)]
    return {path: new_root + path.removeprefix(old_root) for path in paths if path.startswith(old_root)}


def _relocate_paths(value: Any, relocations: Relocations) -> Any:
    """Return a part of a configuration with each relocated `PATH` or `PATH:NAME` replaced, except under `params`."""
    if isinstance(value, dict):
        return {key: item if key == "params" else _relocate_paths(item, relocations) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocate_paths(item, relocations) for item in value]
    if not isinstance(value, str):
        return value
    if value in relocations:
        return relocations[value]
    file, _, name = value.rpartition(":")
    return f"{relocations[file]}:{name}" if file in relocations else value


def _replace_under(config: dict[str, Any], keys: Sequence[str], old: str, new: str) -> dict[str, Any]:
    """Return a copy of a configuration with `old` replaced by `new` in all texts that lie under these nested keys."""
    key, *deeper_keys = keys
    if deeper_keys:
        return config | {key: _replace_under(config[key], deeper_keys, old, new)}
    return config | {key: _replace_in_texts(config[key], old, new)}


def _replace_in_texts(value: object, old: str, new: str) -> object:
    if isinstance(value, dict):
        return {key: _replace_in_texts(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_in_texts(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
