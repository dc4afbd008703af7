"""Gives an export the project's files with which its trial ran, and points its spec at them."""

import glob
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.core.records import Run
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.staleness import FUNCTION_SUFFIX, as_trial
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec.project_folder import uploaded_folder
from orchestrator.spec.reference_syntax import escape
from orchestrator.store.kept_code import KeptCode, Manifest, Omission
from orchestrator.trial.dependencies.places import is_beneath
from orchestrator.trial.dependencies.relevance import is_dotenv

MAX_NAMES_SHOWN = 3
REASONS: dict[Omission, str] = {
    "secret": "may hold a secret",
    "size": "too much data",
    "outside": "outside the project",
    "lost": "changed during the run",
}


class ExportedCode:
    """What the store has kept of the project for one trial. That is nothing if an earlier release ran it.

    Attributes:
        files: The digest of each file, by its path in the project.
        left_out: Why the store lacks each other file that the trial's runs have used.
    """

    def __init__(self, outcome: SweepOutcome, record: TrialRecord) -> None:
        self._outcome = outcome
        self._record = record
        self._linked: set[str] = set()  # the secret files that the user has supplied
        self._kept = KeptCode(outcome.store)
        manifests = (self._kept.manifest(run) for run in self._runs())
        self._manifests = [manifest for manifest in manifests if manifest]
        self._folders = {name for manifest in self._manifests for name in manifest.folders}
        self.files = self._choose_versions(self._manifests)
        self.left_out = {name: reason for manifest in self._manifests for name, reason in manifest.left_out.items()}

    @property
    def original(self) -> str | None:
        """The project's own folder, if the store has code from it, it is on this machine, and it is no job's copy."""
        if not self._manifests or not self._projects:
            return None
        project = self._projects[0]
        return project if os.path.isdir(project) and not uploaded_folder(project) else None

    @property
    def needs_original(self) -> bool:
        """Whether the spec must name the project's own folder, which has what the store lacks."""
        return bool(self.left_out and self.original)

    def restore(self, target: Path) -> None:
        """Write the files into a new folder, which is not made if there are none."""
        executable = {name for manifest in self._manifests for name in manifest.executable}
        self._kept.restore(self.files, executable, target)
        if self.files:
            for name in {*self._folders, self._working_folder or "."}:
                (target / name).mkdir(parents=True, exist_ok=True)

    def link_secret_files(self, target: Path) -> None:
        """Give the restored project in `target` each secret file, such as a `.env`, that the current folder has."""
        for name in self.secret_files:
            link = os.path.normpath(target / name)
            if os.path.isfile(name) and is_beneath(link, str(target)) and not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(os.path.abspath(name), link)
                self._linked.add(name)

    @property
    def secret_files(self) -> list[str]:
        """The files that trials have used, and that were not stored because they may hold a secret."""
        return [name for name, reason in self.left_out.items() if reason == "secret"]

    def describe_left_out(self, needed_only: bool = False) -> str:
        """Return the files that the store lacks, each with the reason, or an empty text.

        `needed_only` skips those that a trial may find elsewhere: files outside the project, and a `.env`, whose
        variables may be set. It also skips those that have been linked.
        """
        names = list(self.left_out)
        if needed_only:
            names = [name for name in names if self.left_out[name] != "outside" and not is_dotenv(name)]
            names = [name for name in names if name not in self._linked]
        shown = [f"{name} ({REASONS[self.left_out[name]]})" for name in names[:MAX_NAMES_SHOWN]]
        return ", ".join(shown) + (" and more" if len(names) > len(shown) else "")

    def relocate(self, spec: dict[str, Any], project: str) -> dict[str, Any]:
        """Return a trial's spec with each path that the store knows moved into the folder `project`."""
        if not self._manifests:
            return spec
        path_keys = [key for key in self._record.inputs if not key.startswith("params.")]
        moved = self._relocate_program(spec, path_keys, project)
        if "evaluate" in spec:
            programs = spec["evaluate"].items()
            moved["evaluate"] = {name: self._relocate_program(keys, ["function"], project) for name, keys in programs}
        return moved

    def _relocate_program(self, keys: dict[str, Any], path_keys: list[str], project: str) -> dict[str, Any]:
        """Return the keys of a trial or of an evaluation with their paths moved, and with the folder to run in."""
        moved = dict(keys)
        for key in {*path_keys, "folder"} - {"command"}:
            moved = self._relocate_key(moved, key, project)
        if "function" in keys and "folder" not in keys and self._working_folder:
            moved["folder"] = _join(project, self._working_folder)
        folder_name = self._name_of(keys["folder"]) if "folder" in keys else None
        if isinstance(keys.get("command"), list) and folder_name:
            moved["command"] = [self._relocate_word(word, folder_name) for word in keys["command"]]
        return moved

    def _relocate_key(self, tree: dict[str, Any], dotted_key: str, project: str) -> dict[str, Any]:
        """Return nested mappings with the paths under one key moved."""
        key, _, deeper_key = dotted_key.partition(".")
        if key not in tree:
            return tree
        if deeper_key and isinstance(tree[key], dict):
            return tree | {key: self._relocate_key(tree[key], deeper_key, project)}
        return tree | {key: self._relocate_value(tree[key], project)}

    def _relocate_value(self, value: Any, project: str) -> Any:
        if isinstance(value, list):
            return [self._relocate_value(item, project) for item in value]
        if not isinstance(value, str):
            return value
        path = FUNCTION_SUFFIX.sub("", value)
        name = self._name_of(path)
        return _join(project, name) + value.removeprefix(path) if name else value

    def _relocate_word(self, word: str, folder_name: str) -> str:
        """Return a command's word, as a path from the folder that it runs in if it is the path of a known file."""
        name = self._name_of(word)
        if name is None:
            return word
        path = os.path.relpath(f"/{name}", f"/{folder_name}")
        return str(escape(path if "/" in path else f"./{path}"))

    def _name_of(self, path: object) -> str | None:
        """Return the path within the project for a spec's absolute path or glob, or None if the store knows none."""
        if not isinstance(path, str) or not os.path.isabs(path):
            return None
        path = os.path.normpath(path).replace("\\${", "${")
        known_names = self.files.keys() | self._folders | self.left_out.keys()
        for project in self._projects:
            if is_beneath(path, project):
                name = os.path.relpath(path, project)
                if name in known_names or (glob.has_magic(name) and self.files):
                    return name
        return None

    @cached_property
    def _projects(self) -> list[str]:
        """The folders at which the project has been, beginning with the one that the trial's paths now name."""
        runs = [run for run in reversed(self._outcome.history.runs) if self._record.id in run.trials]
        projects = [run.owner.get("project") for run in runs]
        if self._record.id in self._outcome.planned:
            projects.insert(0, self._outcome.project)
        return [project for project in dict.fromkeys(projects) if project]

    @property
    def _working_folder(self) -> str | None:
        return self._manifests[-1].working_folder

    def _runs(self) -> list[Run]:
        """Return the runs that have evaluated the trial, and then those that have trained it."""
        history = self._outcome.history
        evaluating_runs = history.runs_at([result["time"] for result in self._record.evaluations.values()])
        training_runs = history.runs_that_trained(self._record)
        return [*(run for run in evaluating_runs if run not in training_runs), *training_runs]

    def _choose_versions(self, manifests: list[Manifest]) -> dict[str, str]:
        """Return each file's version: the latest that the trial is known to have used, or else the latest of all."""
        used_digests = set(self._used_digests())
        versions: dict[str, list[str]] = {}
        for manifest in manifests:
            for name, digests in manifest.files.items():
                versions.setdefault(name, []).extend(digests)
        chosen = {}
        for name, digests in versions.items():
            candidates = [digest for digest in digests if digest in used_digests] or digests
            if candidates:
                chosen[name] = candidates[-1]
        return chosen

    def _used_digests(self) -> Iterator[str]:
        for reader in (self._record, *map(as_trial, self._record.evaluations.values())):
            yield from (identity.partition(":")[0] for identity in reader.inputs.values())
            yield from (read.content for read in self._outcome.history.reads.select(reader.reads))


def _join(project: str, name: str) -> str:
    """Return the path of a name in the project, as a spec writes it."""
    return str(escape(os.path.normpath(os.path.join(project, name))))
