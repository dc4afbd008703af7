"""Prepares a trial's start: it pins hub names to commits, and copies input files for other nodes."""

import contextlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.assignment import InputFile, single_files
from orchestrator.core.errors import InputChanged, SpecError
from orchestrator.core.recipe_config import HubName
from orchestrator.core.records import Pin
from orchestrator.core.usercode import CODE_KEY, import_root
from orchestrator.core.values import digest, is_within
from orchestrator.driver.code_copy import MOST_BYTES, python_files
from orchestrator.driver.events import Prepared
from orchestrator.spec.inputs import content_or_none
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import Digests, visible_files
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)
HUB_TIMEOUT = 20  # seconds
REFUSAL_STATUSES = (401, 403, 404)
KEY_DIGEST_LENGTH = 32


class Upload(NamedTuple):
    """The place of an input's copy in the store's cache."""

    entry: str  # the key of the cache entry
    name: str  # the input's path inside that entry


class Preparation:
    """Pins hub names and uploads inputs, each only once in a run.

    To pin a name is to look up the commit that it stands for now, so that every trial loads the same version.
    `pin` and `prepare` wait for the hub and the store, so the driver runs them off its loop, one at a time.
    """

    def __init__(self, journal: Journal) -> None:
        self._store_location = journal.store.location
        self._recorded_pins = journal.history.pins  # the commit of each hub name, which grows with the ledger
        self._tried_pins: set[str] = set()  # the names that the hub was asked for in this run, even without success
        self._cache = SharedCache(open_files(self._store_location, patience=LONGEST_OUTAGE))
        self._uploads: dict[InputFile, Upload] = {}

    def is_ready(self, trial: TrialSpec, copy: bool) -> bool:
        """Tell whether a trial can start without `prepare`. `copy` says that other nodes need its files."""
        if not all(self._was_looked_up(name) for name in trial.config.hub_names()):
            return False
        return not copy or not self._files_to_upload(trial)

    def uploads(self, trial: TrialSpec) -> dict[str, tuple[str, str]]:
        """Return where the trial's uploaded inputs lie, by the key that names each."""
        inputs = single_files(trial.inputs)
        return {key: self._uploads[file] for key, file in inputs.items() if file in self._uploads}

    def prepare(self, trial: TrialSpec, copy: bool) -> Prepared:
        """Pin a trial's hub names, and with `copy` upload its local inputs to the store's cache."""
        if copy:
            for input_file in self._files_to_upload(trial):
                log.debug("Copying an input of trial %s to the store.", trial.id)
                self._uploads[input_file] = self._upload(input_file, trial.inputs.get(CODE_KEY))
        return self.pin([trial], strict=False)

    def pin(self, trials: Iterable[TrialSpec], strict: bool) -> Prepared:
        """Ask the hub for the commit of each name that the trials use and that has not been looked up yet.

        With `strict`, a name that the hub refuses raises SpecError. Any other failure gives only a warning.

        The pins that are returned are not in the ledger yet. The caller records them.
        """
        trial_by_name = {name: trial for trial in trials for name in trial.config.hub_names()}
        pins = []
        for name, trial in trial_by_name.items():
            if self._was_looked_up(name):
                continue
            self._tried_pins.add(name.pin)
            # A name that came from the environment may be a secret, so its reference is shown in its place.
            shown_name = trial.hidden[name.key] if is_within(name.key, trial.hidden) else name.name
            pin = _look_up(name, shown_name, strict)
            if pin:
                pins.append(pin)
        return Prepared(pins)

    def _was_looked_up(self, name: HubName) -> bool:
        return name.pin in self._recorded_pins or name.pin in self._tried_pins

    def _files_to_upload(self, trial: TrialSpec) -> list[InputFile]:
        """Return the trial's inputs that lie on this machine's disk and have not been uploaded in this run."""
        inputs = single_files(trial.inputs).values()
        return [file for file in inputs if file.location.startswith("/") and file not in self._uploads]

    def _upload(self, input_file: InputFile, listed_code: InputFile | None) -> Upload:
        """Copy an input into the store's cache, unless it is there. A Python file takes other modules along.

        `listed_code` stands for the files that the spec lists under `code`.
        """
        path = Path(input_file.location)
        if path.suffix == ".py":
            root = import_root(path)
            files = self._code_files(path, root, listed_code)
            file_digests = {name: Digests().of(str(file)) for name, file in files.items()}
            entry = f"code-{digest(file_digests, KEY_DIGEST_LENGTH)}"
            name = path.relative_to(root).as_posix()
        else:
            files = _data_files(path)
            entry = f"input-{digest([input_file.content, path.name], KEY_DIGEST_LENGTH)}"
            name = path.name
        if not self._cache.has(entry):
            self._cache.publish(entry, files, check=lambda: _require_unchanged_data(input_file))
        return Upload(entry=entry, name=name)

    def _code_files(self, path: Path, root: Path, listed_code: InputFile | None) -> dict[str, Path]:
        """Return a Python file with the listed code and as many nearby modules as fit, by path within `root`."""
        chosen: list[Path] = []
        total_bytes = 0
        for module in python_files(str(root), self._store_location):
            total_bytes += os.path.getsize(module)
            if total_bytes > MOST_BYTES:
                break
            chosen.append(Path(module))
        chosen.append(path)
        if listed_code:
            chosen += [Path(file) for file, _ in listed_code.parts]
        return {
            file.relative_to(root).as_posix(): file for file in chosen if file.is_file() and file.is_relative_to(root)
        }


def _data_files(path: Path) -> dict[str, Path]:
    """Return a file, or the visible files of a folder, under names that begin with its own."""
    if path.is_dir():
        return {f"{path.name}/{name}": file for name, file in visible_files(path).items()}
    return {path.name: path}


def _require_unchanged_data(input_file: InputFile) -> None:
    """Raise InputChanged if data was edited, so that the edit does not stay in the cache under the old content's name.

    Code needs no such check, since workers read it from the copy that was made when the run began.
    """
    if not input_file.is_code and content_or_none(input_file.location) != input_file.content:
        raise InputChanged(input_file.location)


def _look_up(name: HubName, shown_name: str, strict: bool) -> Pin | None:
    """Return the pin for a hub name, or warn and return None. With `strict`, raise SpecError if the hub refuses it."""
    log.debug("Asking the hub for the commit of %s.", shown_name)
    try:
        return Pin(name=name.pin, of=shown_name, commit=_fetch_commit(name))
    except Exception as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", 0)
        if strict and status in REFUSAL_STATUSES:
            raise SpecError(
                f"{name.key}: {shown_name} is no folder, and the hub does not serve a {name.kind} of that name at "
                f"{name.revision} ({status}). Check the spelling, and HF_TOKEN for a private one."
            ) from None
        cause = type(error).__name__
        log.warning(f"{shown_name} could not be pinned to a commit ({cause}). The workers will try by name.")
        return None


def _fetch_commit(name: HubName) -> str:
    """Return the commit that a hub name stands for now."""
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    if name.kind == "dataset":
        return str(hub.dataset_info(name.name, revision=name.revision, timeout=HUB_TIMEOUT).sha)
    # A downloaded file lies in a folder that is named after its commit. Adapters and tokenizers have no config.json.
    for file in ("config.json", "adapter_config.json"):
        with contextlib.suppress(RemoteEntryNotFoundError):
            return Path(hub.hf_hub_download(name.name, file, revision=name.revision)).parent.name
    return Path(hub.hf_hub_download(name.name, "tokenizer_config.json", revision=name.revision)).parent.name
