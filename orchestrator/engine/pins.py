"""Pins each hub name to a commit the first time that a sweep uses it."""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path

from orchestrator.core.errors import SpecError
from orchestrator.core.recipe import HubName
from orchestrator.core.values import within
from orchestrator.engine.observer import Observer
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.journal import Journal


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


def pin_hub_names(trials: Iterable[TrialSpec], journal: Journal, observer: Observer, strict: bool) -> None:
    """With `strict`, a name that the hub refuses is an error, so that it is found before workers start."""
    names = {name: trial for trial in trials for name in trial.config.hub_names()}
    for name, trial in names.items():
        if name.pin in journal.history.pins or name.pin in journal.unpinned:
            continue
        shown = trial.hidden[name.key] if within(name.key, trial.hidden) else name.name
        try:
            journal.emit({"kind": "pin", "name": name.pin, "of": shown, "commit": _commit(name)})
        except Exception as error:
            status = getattr(
                getattr(error, "response", None) or getattr(error.__cause__, "response", None), "status_code", 0
            )
            if strict and status in (401, 403, 404):
                raise SpecError(
                    f"{name.key}: {shown} is no folder, and the hub does not serve a {name.kind} of that name at "
                    f"{name.revision} ({status}). Check the spelling, and HF_TOKEN for a private one."
                ) from None
            journal.unpinned.add(name.pin)
            observer.warn(
                f"{shown} could not be pinned to a commit ({type(error).__name__}). The workers will try by name."
            )
