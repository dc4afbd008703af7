"""What a trial needs before it can start: its hub names pinned to commits, and its files copied for other nodes."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.core.assignment import InputFile, single_files
from orchestrator.core.errors import InputChanged, SpecError
from orchestrator.core.recipe_config import HubName
from orchestrator.core.records import Pin
from orchestrator.core.usercode import import_root
from orchestrator.core.values import digest, is_within
from orchestrator.driver.code_copy import MOST_BYTES, python_files
from orchestrator.spec.inputs import content_or_none
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.backends.files import LONGEST_OUTAGE, open_files
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import Digests, visible_files
from orchestrator.store.journal import Journal

log = logging.getLogger(__name__)


def _commit(name: HubName) -> str:
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    if name.kind == "dataset":
        return str(hub.dataset_info(name.name, revision=name.revision, timeout=20).sha)
    with contextlib.suppress(RemoteEntryNotFoundError):
        return Path(hub.hf_hub_download(name.name, "config.json", revision=name.revision)).parent.name
    return Path(hub.hf_hub_download(name.name, "tokenizer_config.json", revision=name.revision)).parent.name


def _require(found: InputFile) -> None:
    if content_or_none(found.location) != found.content:
        raise InputChanged(found.location)


@dataclass
class Prepared:
    pins: list[Pin]


class Preparation:
    """`pin` and `prepare` wait for the hub and the store, so the driver runs them off its loop, one at a time."""

    def __init__(self, journal: Journal) -> None:
        self._store, self._pinned, self._tried = journal.store.location, journal.history.pins, set[str]()
        self._cache = SharedCache(open_files(self._store, patience=LONGEST_OUTAGE))
        self._copies: dict[InputFile, tuple[str, str]] = {}

    def is_ready(self, trial: TrialSpec, copy: bool) -> bool:
        return all(map(self._is_settled, trial.config.hub_names())) and not (copy and self._unsent(trial))

    def _is_settled(self, name: HubName) -> bool:
        return name.pin in self._pinned or name.pin in self._tried

    def uploads(self, trial: TrialSpec) -> dict[str, tuple[str, str]]:
        return {key: self._copies[x] for key, x in single_files(trial.inputs).items() if x in self._copies}

    def prepare(self, trial: TrialSpec, copy: bool) -> Prepared:
        for found in self._unsent(trial) if copy else ():
            log.debug("Copying an input of trial %s to the store.", trial.id)
            self._copies[found] = self._send(found, trial.inputs.get("code"))
        return self.pin([trial], strict=False)

    def pin(self, trials: Iterable[TrialSpec], strict: bool) -> Prepared:
        """With `strict`, a name that the hub refuses is an error."""
        pins = []
        for name, trial in {name: x for x in trials for name in x.config.hub_names()}.items():
            if self._is_settled(name):
                continue
            self._tried.add(name.pin)
            shown = trial.hidden[name.key] if is_within(name.key, trial.hidden) else name.name
            log.debug("Asking the hub for the commit of %s.", shown)
            try:
                pins.append(Pin(name.pin, shown, _commit(name)))
            except Exception as error:
                response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
                if strict and (status := getattr(response, "status_code", 0)) in (401, 403, 404):
                    raise SpecError(
                        f"{name.key}: {shown} is no folder, and the hub does not serve a {name.kind} of that name at "
                        f"{name.revision} ({status}). Check the spelling, and HF_TOKEN for a private one."
                    ) from None
                why = type(error).__name__
                log.warning(f"{shown} could not be pinned to a commit ({why}). The workers will try by name.")
        return Prepared(pins)

    def _unsent(self, trial: TrialSpec) -> list[InputFile]:
        files = single_files(trial.inputs).values()
        return [x for x in files if x.location.startswith("/") and x not in self._copies]

    def _send(self, found: InputFile, code: InputFile | None) -> tuple[str, str]:
        """Gives the cache entry and the name in it. A Python file takes the modules around it, and `code`."""
        path = Path(found.location)
        files = {f"{path.name}/{x}": y for x, y in visible_files(path).items()} if path.is_dir() else {path.name: path}
        key, name = f"input-{digest([found.content, path.name], 32)}", path.name
        if path.suffix == ".py":
            root = import_root(path)
            name = path.relative_to(root).as_posix()
            matched = [file for file, _ in code.parts] if code else []
            modules = list(python_files(str(root), self._store))
            sizes = itertools.accumulate(map(os.path.getsize, modules))
            fitting = [file for file, size in zip(modules, sizes, strict=True) if size <= MOST_BYTES]
            near = map(Path, [*fitting, found.location, *matched])
            files = {x.relative_to(root).as_posix(): x for x in near if x.is_file() and x.is_relative_to(root)}
            key = f"code-{digest({inner: Digests().of(str(file)) for inner, file in files.items()}, 32)}"
        if not self._cache.has(key):
            # An edit must not stay in the cache under the old content's name. For code, the run's copy goes on top.
            self._cache.publish(key, files, check=lambda: None if found.is_code else _require(found))
        return key, name
