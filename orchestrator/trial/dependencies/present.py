"""Tells what a trial would find today in place of what it once read."""

import os
from collections.abc import Callable, Mapping

from orchestrator.core.reads import ABSENT, UNKNOWN, Read
from orchestrator.store.digests import Digests
from orchestrator.trial.dependencies import contents
from orchestrator.trial.dependencies.named_objects import object_content
from orchestrator.trial.dependencies.places import Place
from orchestrator.trial.overlay import content_of, on_disk

FOLDER = "folder"  # the content of a folder that lies where nothing was


class Present:
    """Looks again at recorded reads. A file whose stamp is unchanged is not opened.

    Attributes:
        new_stamps: The stamp of each file that had to be opened, and proved unchanged.
    """

    def __init__(
        self,
        place: Place,
        variables: Mapping[str, str] | None,
        digests: Digests,
        source: Callable[[str], bytes | None] = on_disk,
    ) -> None:
        """Prepare to look, from where a trial would run today.

        Args:
            variables: The environment that it would have. With None, variables are taken to be unchanged.
            source: Gives the source of a module that it would run, by its path.
        """
        self.new_stamps: dict[Read, str] = {}
        self._place = place
        self._variables = variables
        self._digests = digests
        self._source = source
        self._has_project = os.path.isdir(place.root)

    def of(self, read: Read) -> Read:
        """Return what would be recorded today. That is the very same object if nothing that matters has changed.

        What cannot be seen from this machine is taken to be unchanged: a project whose folder is not here, a path
        outside the project whose whole folder is missing, and an address that S3 does not answer for.
        """
        if read.kind == "variable":
            return self._variable(read)
        if read.kind == "object":
            content = object_content(read.name) or read.content
            return read if content == read.content else read._replace(content=content)
        if not self._has_project or read.kind not in ("module", "file", "listing"):
            return read
        path = self._place.locate(read)
        if read.kind == "module":
            today = self._module(read, path)
        elif read.kind == "file":
            today = self._file(read, path)
        else:
            today = self._listing(read, path)
        if today is read or not read.name.startswith(".."):
            return today
        folder = path if read.kind == "listing" else os.path.dirname(path)
        is_old_module_left_behind = read.kind == "module" and not read.detail and today.content == ABSENT
        return today if os.path.isdir(folder) and not is_old_module_left_behind else read

    def _variable(self, read: Read) -> Read:
        if self._variables is None:
            return read
        content = contents.variable_content(read.name, self._variables)
        return read if content == read.content else read._replace(content=content)

    def _module(self, read: Read, path: str) -> Read:
        source = self._source(path)
        if source is None:
            return read._replace(content=ABSENT, detail="")
        if content_of(source) == read.content:
            return read
        syntax = contents.syntax_digest(source)
        return read if syntax == read.detail else read._replace(content=content_of(source), detail=syntax)

    def _file(self, read: Read, path: str) -> Read:
        stamp = contents.present_stamp(path)
        short_stamp = contents.short_stamp(stamp)
        if short_stamp == read.detail:
            return read
        content = self._file_content(read, path, stamp) if stamp else ABSENT
        if content != read.content:
            return read._replace(content=content, detail=short_stamp)
        if content != contents.PRESENT:
            self.new_stamps[read] = short_stamp
        return read

    def _file_content(self, read: Read, path: str, stamp: str) -> str:
        """Return the content of a path that exists. An empty one where nothing was is a mere flag, and no input."""
        if read.content == contents.PRESENT:
            return read.content
        try:
            if os.path.isdir(path):
                return FOLDER if os.listdir(path) else ABSENT
            if read.content == ABSENT and not os.path.getsize(path):
                return ABSENT
            if read.content.startswith(contents.BY_SIZE):
                return contents.size_and_time(stamp)
            return contents.file_content(path, self._digests)
        except PermissionError:  # another user looks at the results
            return read.content
        except OSError:
            return UNKNOWN

    def _listing(self, read: Read, folder: str) -> Read:
        content = contents.listing_content(folder, read.detail, self._place.store)
        return read if content == read.content else read._replace(content=content)
