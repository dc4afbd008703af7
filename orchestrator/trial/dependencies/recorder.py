"""Turns the accesses of one attempt into the reads that the ledger keeps."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping

from orchestrator.core.reads import ABSENT, UNKNOWN, Kind, Read
from orchestrator.core.redaction import Redactor, secrets_among
from orchestrator.store.digests import Digests
from orchestrator.trial import audit, overlay
from orchestrator.trial.dependencies import contents, named, relevance
from orchestrator.trial.dependencies.named_folder import NamedFolder
from orchestrator.trial.dependencies.named_objects import NamedObject
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.dependencies.unwatched_code import accesses_in_source
from orchestrator.trial.reads import Access, Seen

CLOCK_TICK_NS = 10**7  # the kernel dates files by a clock that lags by up to this
MAX_UNSEEN_BYTES_TO_HASH = 2**33  # of one named folder. Further files are known by their size and time


class ReadRecorder:
    """Hashes what an attempt reads, and sorts its inputs from its outputs. Any thread may call its methods."""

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
        self._in_id = in_id
        self._id_prefixes = tuple(f"{path}/" for path in in_id)
        self._copy = copy
        self._secrets = secrets
        self._named_objects: dict[str, NamedObject] = {}
        self._began_ns = time.time_ns() - CLOCK_TICK_NS
        self._lock = threading.RLock()
        self._news: list[Read] = []
        # The following are by normal path. An "event path" also says whether the path was given as a relative one.
        self._stamps: dict[str, str] = {}  # of each file that was read, at that time
        self._updated: set[str] = set()  # files that were opened for reading and writing
        self._outputs: set[str] = set()
        self._unsent_outputs: list[tuple[Kind, str]] = []
        self._missing: dict[str, str] = {}  # the event path of each file that was looked for in vain
        self._unsent_missing: list[str] = []
        self._unsent_found: list[str] = []  # the event path of each that was only found to exist
        self._named_missing: set[str] = set()
        self._named_folders: dict[str, NamedFolder] = {}
        self._undecided_folders: list[NamedFolder] = []
        self._busy_listings: dict[str, Access] = {}
        self._unparsed_modules: list[tuple[str, str, bytes]] = []  # each with the digest of what ran, and its source
        self._modules_run: set[str] = set()  # by real path
        self._modules_opened: list[str] = []  # likewise. An interpreter that we cannot watch may run these
        self._listings: set[tuple[str, str]] = set()  # each with its glob

    @functools.cached_property
    def _redactor(self) -> Redactor:
        return Redactor({**secrets_among(self.variables), **self._secrets})

    def source(self, path: str) -> bytes | None:
        """Return the source that this trial would run for a module."""
        return self._copy[path] if path in self._copy else overlay.on_disk(path)

    def take_in(self, accesses: Iterable[Seen]) -> None:
        """Hash and sort these accesses. The reads that they give wait for `news`."""
        with self._lock:
            for access in accesses:
                if isinstance(access, Read):
                    self._news.append(access)
                elif access.kind == audit.ASKED:
                    self._take_variable(access.subject)
                elif access.kind == named.OBJECT:
                    self._take_object(access.subject)
                else:
                    self._take_path(access)

    def news(self, is_last: bool = False) -> list[Read]:
        """Return the reads since the last call. The last call also looks for what has changed during the attempt."""
        with self._lock:
            self._count_named_folders()
            self._narrow_busy_listings()
            if is_last:
                self._follow_unwatched_code()
                self._find_unseen_writes()
            self._parse_modules()
            self._settle_found()
            for path in self._unsent_missing:
                self._settle_missing(path)
            for kind, path in self._unsent_outputs:
                if os.path.lexists(path) or path in self._stamps:  # a scratch file that is gone needs no record
                    self._news.append(Read(kind=kind, name=self.place.name(path)))
            news = self._news
            self._news = []
            self._unsent_missing = []
            self._unsent_outputs = []
            return news

    # Single accesses

    def _take_variable(self, name: str) -> None:
        if relevance.is_relevant_variable(name):
            content = contents.variable_content(name, self.variables)
            self._news.append(Read(kind="variable", name=name, content=content))

    def _take_object(self, address: str) -> None:
        if address not in self._named_objects:
            self._named_objects[address] = NamedObject(address)
            self._news += self._named_objects[address].first_reads()

    def _take_path(self, access: Access) -> None:
        path = os.path.normpath(access.subject)
        if access.kind == overlay.RAN:
            self._modules_run.add(path)
            self._take_module(path, access.detail)
        elif access.kind == audit.OPENED and access.detail and path.endswith(".py") and path not in self._ignored:
            self._take_opened_module(os.path.realpath(path))
        elif path in self._ignored or f"{path}/".startswith(self._id_prefixes):
            return
        elif access.kind in (audit.OUTPUT, audit.MADE):
            self._add_output("output" if access.kind == audit.OUTPUT else "made", path)
        elif access.kind == audit.LISTED:
            self._take_listing(access, path)
        elif access.kind == audit.FOUND:
            self._unsent_found.append(access.subject)
        elif access.kind == audit.NAMED:
            self._take_named(access, path)
        elif path not in self._outputs:
            self._take_opened(access, path)

    def _take_opened_module(self, path: str) -> None:
        if path not in self._modules_run and path not in self._modules_opened and not overlay.is_installed(path):
            self._modules_opened.append(path)
            self._take_module(path, overlay.content_of(self.source(path) or b""))

    def _take_module(self, path: str, content: str) -> None:
        """Record a Python file. One that is not in the run's copy may have been generated while the trial ran."""
        if path in self._in_id or path in self._outputs:
            return
        stamp = "" if path in self._copy else contents.present_stamp(path)
        if stamp and self._is_from_this_attempt(stamp):
            self._add_change(path, stamp)
        self._unparsed_modules.append((path, content, self.source(path) or b""))

    def _take_opened(self, access: Access, path: str) -> None:
        if access.kind == audit.UPDATED:
            self._updated.add(path)
        if not access.detail:
            if path not in self._missing:
                self._missing[path] = access.subject
                self._unsent_missing.append(path)
        elif path not in self._stamps:
            self._take_file(access.subject, path, access.detail)
            self.take_in(named.script_accesses(path, self.place.folder))

    def _take_file(self, event_path: str, path: str, stamp: str, by_size: bool = False) -> None:
        """Record a file that had this stamp when it was read. With `by_size` it is not hashed."""
        if relevance.is_credential_file(path, contents.size_in(stamp)):
            return
        self._stamps[path] = stamp
        content = contents.size_and_time(stamp) if by_size else _content_at(path, stamp)
        was_written_meanwhile = self._is_from_this_attempt(stamp)
        if was_written_meanwhile and not os.path.exists(path):  # a scratch file
            self._outputs.add(path)
            return
        self._add("file", event_path, content, contents.short_stamp(stamp))
        if was_written_meanwhile:
            self._add_change(path, stamp)

    def _is_from_this_attempt(self, stamp: str) -> bool:
        changed_ns = int(stamp.partition(":")[0])
        return self._began_ns <= changed_ns <= time.time_ns()

    def _take_named(self, access: Access, path: str) -> None:
        if not access.detail:
            self._named_missing.add(path)
        elif not self.place.is_busy(path) and path not in self._named_folders:
            self._named_folders[path] = NamedFolder(access.subject, self.place.store)
            self._undecided_folders.append(self._named_folders[path])

    def _take_listing(self, access: Access, path: str) -> None:
        if access.detail in ("", "*") and self.place.is_busy(path):
            if access.detail or path not in self._busy_listings:
                self._busy_listings[path] = access
        else:
            self._add_listing(access.subject, access.detail or "*")

    # What is decided only when a result rests on it

    def _narrow_busy_listings(self) -> None:
        """Record a listing of a busy folder, such as the project's own, only for the kinds of file read there.

        It counts whole if the user's code listed it, and then opened nothing in it.
        """
        for folder, access in self._busy_listings.items():
            suffixes = {os.path.splitext(path)[1] for path in self._stamps if os.path.dirname(path) == folder}
            patterns = [f"*{suffix}" for suffix in suffixes]
            if any(os.path.dirname(listed) == folder for listed, _ in self._listings):
                patterns.append("*/")
            for pattern in patterns or filter(None, [access.detail]):
                self._add_listing(access.subject, pattern)

    def _count_named_folders(self) -> None:
        """Record the files of each named folder that native code may have read."""
        for folder in self._undecided_folders:
            names = folder.unseen_inputs(self._stamps)
            if names is folder.files:
                self._add_listing(folder.event_path, "*" if folder.is_too_large else "**")
            hashed_bytes = 0
            for name in sorted(names):
                path = f"{folder.path}/{name}"
                stamp = contents.present_stamp(path)
                if not stamp or path in self._outputs or not os.path.isfile(path):
                    continue
                hashed_bytes += contents.size_in(stamp)
                event_path = f"{folder.event_path}/{name}"
                if path.endswith(".py"):
                    self._take_path(Access(kind=audit.OPENED, subject=event_path, detail=stamp))
                elif self._is_from_this_attempt(stamp):  # the trial may have read it before the change, or after
                    self._add("file", event_path, UNKNOWN)
                    self._add_change(path, stamp)
                else:
                    self._take_file(event_path, path, stamp, by_size=hashed_bytes > MAX_UNSEEN_BYTES_TO_HASH)
        self._undecided_folders = []

    def _follow_unwatched_code(self) -> None:
        """Record what the Python files spell out that were named or opened, but were never seen to run."""
        for path in self._modules_opened:  # the list grows meanwhile, by the modules that these import
            if path not in self._modules_run:
                self.take_in(accesses_in_source(path, self.place))

    def _parse_modules(self) -> None:
        """Record the new modules with their syntax.

        That waits for the trial's own thread, since before Python 3.11.8 two threads that parse at once can fail.
        """
        for path, content, source in self._unparsed_modules:
            is_what_ran = overlay.content_of(source) == content
            self._add(
                "module", path, content, contents.syntax_digest(source, remember=True) if is_what_ran else UNKNOWN
            )
        self._unparsed_modules = []

    def _settle_found(self) -> None:
        """Record the files that were found and not read. An empty one is a mere flag, and no input."""
        for event_path in self._unsent_found:
            path = os.path.normpath(event_path)
            is_known = path in self._stamps or path in self._outputs or path in self._missing
            if not is_known and os.path.isfile(path) and contents.size_in(contents.present_stamp(path)):
                self._add("file", event_path, contents.PRESENT)
        self._unsent_found = []

    def _settle_missing(self, path: str) -> None:
        """Record a file that was looked for in vain, unless the trial has written it since.

        A program may ask whether a token that it was given is the name of a file, and that must not be recorded.
        """
        if path not in self._outputs and not relevance.is_log(path) and not self._redactor.found_in(path):
            self._add("file", self._missing[path], ABSENT, contents.short_stamp(""))

    def _find_unseen_writes(self) -> None:
        """Record what has changed or appeared during the attempt, although Python was not seen to write it."""
        for path, stamp in self._stamps.items():
            last_stamp = contents.present_stamp(path)
            if last_stamp != stamp and path not in self._outputs:
                was_only_touched = _content_at(path, last_stamp) == _content_at(path, stamp) != UNKNOWN
                if not was_only_touched:
                    self._add_change(path, last_stamp)
        for path in self._missing:
            if path in self._updated:  # a database creates its file
                self._add_output("output", path)
            elif path in self._stamps or not relevance.could_be_settings(path):  # the user may write those meanwhile
                self._add_output("made", path)
        for path in self._named_missing:
            self._add_output("made" if os.path.isdir(path) else "output", path)
        for named_object in self._named_objects.values():
            self._news += named_object.last_reads()
        for folder in self._named_folders.values():
            for name in folder.new_files():
                self._add_output("output", f"{folder.path}/{name}")

    # Adding reads

    def _add(self, kind: Kind, event_path: str, content: str, detail: str = "") -> None:
        name = self.place.name(os.path.normpath(event_path))
        self._news.append(
            Read(kind=kind, name=name, content=content, detail=detail, given=self.place.given(event_path))
        )

    def _add_listing(self, event_path: str, pattern: str) -> None:
        path = os.path.normpath(event_path)
        if (path, pattern) not in self._listings:
            self._listings.add((path, pattern))
            self._add("listing", event_path, contents.listing_content(path, pattern, self.place.store), pattern)

    def _add_output(self, kind: Kind, path: str) -> None:
        if path not in self._outputs:
            self._unsent_outputs.append((kind, path))
        if kind == "output":
            self._outputs.add(path)

    def _add_change(self, path: str, stamp: str) -> None:
        """Record that a file was written during the attempt. That is an output if the trial evidently did it."""
        if path in self._updated or relevance.is_log(path):
            self._add_output("output", path)
        else:
            self._news.append(Read(kind="changed", name=self.place.name(path), detail=contents.short_stamp(stamp)))


@functools.lru_cache(maxsize=2**18)
def _content_at(path: str, stamp: str) -> str:
    """Return the digest that a file had under a stamp, or UNKNOWN if it has changed and was not hashed before."""
    digests = Digests()
    with contextlib.suppress(OSError):
        content = contents.file_content(path, digests)
        if contents.present_stamp(path) == stamp:
            digests.remember()
            return content
    return UNKNOWN
