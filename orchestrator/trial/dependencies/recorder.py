"""Turns the accesses of one attempt into the reads that the ledger keeps."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping

from orchestrator.core.reads import Read
from orchestrator.core.usercode import LINKED_FOLDERS
from orchestrator.trial import audit, overlay
from orchestrator.trial.dependencies import contents, named, relevance
from orchestrator.trial.dependencies.file_recorder import FileRecorder
from orchestrator.trial.dependencies.folder_recorder import FolderRecorder
from orchestrator.trial.dependencies.module_recorder import ModuleRecorder
from orchestrator.trial.dependencies.named_objects import NamedObject
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.dependencies.unwatched_code import accesses_in_source
from orchestrator.trial.reads import Access, Seen


class ReadRecorder:
    """Hands each access that can matter to the recorder of its kind. Any thread may call its methods."""

    def __init__(
        self,
        place: Place,
        *,
        ignored: relevance.IgnoredFolders,
        in_id: Collection[str],
        copy: Mapping[str, bytes],
        variables: Mapping[str, str],
        secrets: Mapping[str, str],
    ) -> None:
        """Prepare for an attempt that begins now.

        Args:
            in_id: The real paths of the files and folders that count in the trial's id, and so need no record.
            copy: The run's copy of the code, by path.
            variables: The environment with which the attempt begins.
            secrets: Those of the spec, as a Redactor takes them.
        """
        self.place = place
        self.variables = variables
        self._ignored = ignored
        self._id_prefixes = tuple(f"{path}/" for path in in_id)
        self._lock = threading.RLock()
        self._files = FileRecorder(place, secrets)
        self._modules = ModuleRecorder(self._files, in_id, copy)
        self._folders = FolderRecorder(self._files, self._modules)
        self._objects: dict[str, NamedObject] = {}  # by s3:// address

    def source(self, path: str) -> bytes | None:
        """Return the source that this trial would run for a module."""
        return self._modules.source(path)

    def take_in(self, accesses: Iterable[Seen]) -> None:
        """Hash and sort these accesses. The reads that they give wait for `news`."""
        with self._lock:
            for access in accesses:
                if isinstance(access, Read):
                    self._files.add(access)
                elif access.kind == audit.ASKED:
                    self._take_variable(access.subject)
                elif access.kind == named.OBJECT:
                    self._take_object(access.subject)
                elif access.kind == overlay.RAN:
                    self._modules.note_run(access.subject, access.detail)
                else:
                    self._take_path(access)

    def news(self, is_last: bool = False) -> list[Read]:
        """Return the reads since the last call. The last call also looks for what has changed during the attempt."""
        with self._lock:
            self._folders.settle()
            if is_last:
                self._finish()
            self._modules.settle()
            return self._files.news()

    def _finish(self) -> None:
        for path in self._modules.never_run():  # an interpreter that cannot be watched may have run it
            self.take_in(accesses_in_source(path, self.place))
        self._files.find_unseen_writes()
        self._folders.find_unseen_writes()
        for named_object in self._objects.values():
            for read in named_object.last_reads():
                self._files.add(read)

    def _take_variable(self, name: str) -> None:
        if relevance.is_relevant_variable(name):
            content = contents.variable_content(name, self.variables)
            self._files.add(Read(kind="variable", name=name, content=content))

    def _take_object(self, address: str) -> None:
        if address not in self._objects:
            self._objects[address] = NamedObject(address)
            self.take_in(self._objects[address].first_reads())

    def _take_path(self, access: Access) -> None:
        # What a script opens beside its copy of the config file is a link to the user's own file.
        _, is_linked, real_path = access.subject.partition(f"/{LINKED_FOLDERS}/")
        if is_linked:
            access = access._replace(subject=os.path.normpath(f"/{real_path}"))
        kind, event_path, detail = access
        path = os.path.normpath(event_path)
        if path in self._ignored:
            return
        if kind == audit.OPENED and detail and path.endswith(".py"):
            self._modules.note_opened(os.path.realpath(path))
        elif f"{path}/".startswith(self._id_prefixes):
            return
        elif kind == audit.OUTPUT:
            self._files.note_output(path)
        elif kind == audit.MADE:
            self._files.note_made(path)
        elif kind == audit.FOUND:
            self._files.note_found(event_path)
        elif kind == audit.LISTED:
            self._folders.note_listing(event_path, pattern=detail)
        elif kind == audit.NAMED and detail == audit.FOLDER:
            self._folders.note_named_folder(event_path)
        elif kind == audit.NAMED:
            self._folders.note_named_missing(path)
        elif path not in self._files.outputs:
            self._take_opened(access, path)

    def _take_opened(self, access: Access, path: str) -> None:
        kind, event_path, stamp = access
        if kind == audit.UPDATED:
            self._files.note_updatable(path)
        if not stamp:
            self._files.note_missing(event_path)
        elif path not in self._files.stamps:
            self._files.note_read(event_path, stamp)
            if path.endswith(named.SHELL_SUFFIXES):
                self.take_in(named.script_accesses(path, self.place.folder))
