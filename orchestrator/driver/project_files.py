"""Chooses the files of the user's project that the store keeps for one run, and builds that run's manifest.

Code is always kept. Data is kept if the trials' own code has read it and there is little of it. A Ray job's folder is
thrown away, so there the data that the spec names is kept too, and far more of it.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.assignment import single_files
from orchestrator.core.reads import ABSENT, UNKNOWN, Read
from orchestrator.core.redaction import Redactor
from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.driver.secret_files import may_hold_secret
from orchestrator.spec.project_folder import shared_folder
from orchestrator.spec.settings import inside_job
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.digests import visible_files
from orchestrator.store.kept_code import Manifest, Omission, digest_of
from orchestrator.trial.dependencies import contents
from orchestrator.trial.dependencies.places import is_beneath
from orchestrator.trial.overlay import is_installed, on_disk

MAX_NEARBY_MODULES = 1000  # that are kept although no trial is known to import them
MAX_NAMES_LEFT_OUT = 100  # that a manifest lists for their size


class Allowance(NamedTuple):
    """How much may be kept for one run, beside the run's copy of the code."""

    files: int
    bytes: int


ALLOWANCE = Allowance(files=1000, bytes=16 * 2**20)
ALLOWANCE_IN_A_JOB = Allowance(files=100_000, bytes=512 * 2**20)


class UsedFile(NamedTuple):
    """A file that a trial needs."""

    path: str
    digest: str | None = None  # of the content that the trial used, or None if any content will do


class ProjectFiles:
    """Gathers what one run keeps.

    Attributes:
        manifest: What has been chosen so far.
        unstored: The chosen contents by digest. The caller takes out those that it has stored.
    """

    def __init__(self, project: str, store_location: str) -> None:
        self._project = project
        self._store_location = store_location
        self._working_folder = os.getcwd()
        self._is_job = inside_job()
        self._allowance = ALLOWANCE_IN_A_JOB if self._is_job else ALLOWANCE
        self._copy: dict[str, bytes] = {}  # the run's copy of the code, by path
        self._seen: set[UsedFile] = set()
        self.unstored: dict[str, bytes] = {}
        self.manifest = Manifest()
        if is_beneath(self._working_folder, project):
            self.manifest.working_folder = self._name(self._working_folder)

    def add_copied_code(self, files: Iterable[tuple[str, bytes]], redact: Redactor) -> None:
        """Keep further files of the run's copy of the code. A trial may import any of them when it runs again."""
        for path, content in files:
            self._copy[path] = content
            is_wanted = is_beneath(path, self._project) and len(self._copy) <= MAX_NEARBY_MODULES
            if is_wanted and not may_hold_secret(path, content, redact):
                self._keep(path, content)

    def add_inputs(self, trial: TrialSpec, redact: Redactor) -> None:
        """Keep the files that a trial's spec names."""
        own_folder = getattr(trial.config, "folder", None)
        if own_folder:
            self._add_folder(own_folder)
        for key, input_file in single_files(trial.inputs).items():
            if key == CONFIG_KEY and input_file.data:
                path = getattr(trial.config, CONFIG_KEY)
                self._copy[path] = input_file.data
                self._add_files([UsedFile(path, input_file.content)], redact)
            elif input_file.is_program(key):
                self._add_files([UsedFile(*part) for part in input_file.parts], redact)
            elif self._is_job and is_beneath(input_file.location, self._project):
                self._add_files(self._files_of_data(input_file.location, input_file.content), redact)

    def add_reads(self, trial: TrialSpec, reads: Iterable[Read], outputs: set[str], redact: Redactor) -> None:
        """Keep the files that a trial has read. `outputs` names those that trials have written, as reads do."""
        runs_in = getattr(trial.config, "folder", None) or self._working_folder
        root = trial.code_root or runs_in
        used_files = []
        for read in reads:
            if read.kind not in ("module", "file", "listing") or read.content == ABSENT:
                continue
            if _is_output(read.name, outputs):
                continue
            path = os.path.normpath(os.path.join(root, read.name))
            was_relative = bool(read.given) and not os.path.isabs(read.given)
            is_in_store = is_beneath(path, self._store_location)
            is_elsewhere = is_in_store or not (is_beneath(path, self._project) or shared_folder(path, self._project))
            if was_relative and (is_elsewhere or not is_beneath(runs_in, self._project)):
                self._leave_out(path, "outside")
            elif read.kind == "module":
                used_files.append(UsedFile(path, read.content))
            elif not is_elsewhere:  # otherwise the program names it by a path that does not depend on the project's
                used_files += self._files_of_read(path, read, outputs)
        self._add_files(used_files, redact)

    def _files_of_data(self, location: str, content: str) -> list[UsedFile]:
        if not os.path.isdir(location):
            return [UsedFile(location, content)]
        self._add_folder(location)
        return [UsedFile(str(path)) for path in visible_files(Path(location)).values()]

    def _files_of_read(self, path: str, read: Read, outputs: set[str]) -> Iterator[UsedFile]:
        """Yield the file that was read, or the files that were listed."""
        if read.kind == "file":
            is_hashed = read.content not in (contents.PRESENT, UNKNOWN) and not read.content.startswith(
                contents.BY_SIZE
            )
            yield UsedFile(path, read.content if is_hashed else None)
            return
        self._add_folder(path)
        for name in read.listed_names:
            entry = os.path.join(path, name)
            if _is_output(read.listed_path(name), outputs):
                continue
            if os.path.isdir(entry):
                self._add_folder(entry)
            else:
                yield UsedFile(entry)

    def _add_folder(self, path: str) -> None:
        if is_beneath(path, self._project) and self._name(path) not in self.manifest.folders:
            self.manifest.folders.append(self._name(path))

    def _add_files(self, files: Iterable[UsedFile], redact: Redactor) -> None:
        """Keep files that trials need, or note why not. A part of a data set is of no use, so data is kept whole."""
        new_files = [file for file in dict.fromkeys(files) if file not in self._seen and not is_installed(file.path)]
        self._seen.update(new_files)
        data = []
        for file in new_files:
            if not is_beneath(file.path, self._project):
                self._leave_out(file.path, "outside")
            elif file.path in self._copy or file.path.endswith(".py"):
                self._add_file(file, redact)
            else:
                data.append(file)
        is_allowed = self._take_from_allowance({file.path for file in data})
        for file in data:
            if is_allowed:
                self._add_file(file, redact)
            elif len(self.manifest.left_out) < MAX_NAMES_LEFT_OUT:
                self._leave_out(file.path, "size")

    def _take_from_allowance(self, paths: set[str]) -> bool:
        """Tell whether these files fit into what is left of the allowance, and if so, count them against it."""
        new_paths = [path for path in paths if self._name(path) not in self.manifest.files]
        if len(new_paths) > self._allowance.files:
            return False
        size = sum(contents.size_in(contents.present_stamp(path)) for path in new_paths)
        if size > self._allowance.bytes:
            return False
        self._allowance = Allowance(files=self._allowance.files - len(new_paths), bytes=self._allowance.bytes - size)
        return True

    def _add_file(self, file: UsedFile, redact: Redactor) -> None:
        versions = self.manifest.files.get(self._name(file.path), [])
        if file.digest in versions or (versions and file.digest is None):
            return
        content = self._copy.get(file.path)
        if content is None or file.digest not in (None, digest_of(content)):
            content = on_disk(file.path) if os.path.isfile(file.path) else None
        if content is not None and may_hold_secret(file.path, content, redact):
            self._leave_out(file.path, "secret")
        elif content is not None and file.digest in (None, digest_of(content)):
            self._keep(file.path, content)
        else:
            self._leave_out(file.path, "lost")

    def _keep(self, path: str, content: bytes) -> None:
        name = self._name(path)
        digest = digest_of(content)
        versions = self.manifest.files.setdefault(name, [])
        if digest not in versions:
            versions.append(digest)
            self.unstored[digest] = content
        if os.access(path, os.X_OK) and name not in self.manifest.executable:
            self.manifest.executable.append(name)

    def _leave_out(self, path: str, reason: Omission) -> None:
        self.manifest.left_out[self._name(path)] = reason

    def _name(self, path: str) -> str:
        return os.path.relpath(path, self._project)


def _is_output(name: str, outputs: set[str]) -> bool:
    """Tell whether a trial has made a path or a folder above it, as when it downloads a data set."""
    while name and name not in outputs:
        name = name.rpartition("/")[0]
    return bool(name)
