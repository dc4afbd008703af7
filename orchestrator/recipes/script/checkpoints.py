"""Looks after the folder that a script saves into, of which copies become the trial's checkpoints."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from orchestrator.recipes.capture.listing import Listing, list_files
from orchestrator.recipes.capture.taps.model_files import may_be_weights
from orchestrator.recipes.script.resume_point import newest_checkpoint
from orchestrator.store.migrations import format1_checkpoints
from orchestrator.store.sweeps import OUTPUT_SNAPSHOT, SCRIPT_CHECKPOINT, SCRIPT_SPARES
from orchestrator.trial.read_watch import ReadWatch
from orchestrator.trial.trial import Trial

NUMBER = re.compile(r"[\d.]+")


def weights_in(listing: Listing) -> Listing:
    """Return the files of a listing that may hold weights."""
    return {path: stamp for path, stamp in listing.items() if may_be_weights(path)}


class CheckpointFolder:
    """The folder that a script is told to save into. The ranks on one node share it, and the first of them manages it.

    A script that does not know of this folder saves elsewhere. Our wrapper of torch.save then writes a second copy of
    the weights, called a spare, into the folder `spares`, which is listed and copied while the main folder is empty.
    Spares are good for exporting weights, but the script would not resume from them.

    Attributes:
        is_known_to_script: Whether the script seems to know of this folder, and so needs no spares.
        last_copied: The files as they were at the latest copy, or when they were restored.
    """

    def __init__(self, trial: Trial, is_known_to_script: bool) -> None:
        self.path = trial.folder / SCRIPT_CHECKPOINT
        self.spares = trial.folder / SCRIPT_SPARES
        self.is_known_to_script = is_known_to_script
        self.last_copied: Listing = {}
        self._trial = trial
        self._is_first_on_node = trial.context.ranks.local_rank == 0
        self._spares_at_last_report: Listing = {}
        self._restored_files = ReadWatch()

    def restore(self, wait_for_all_ranks: Callable[[], object]) -> None:
        """Fill the folder from the trial's checkpoint, if it has one. Every rank calls this.

        The folder is emptied first. Otherwise the script would resume from what a crashed attempt has left in it, which
        may be of a later step than the reports that still count.
        """
        checkpoint = self._trial.checkpoint
        self.clear()
        wait_for_all_ranks()
        self.path.mkdir(exist_ok=True)
        if checkpoint:
            self._restore_from(checkpoint)
        wait_for_all_ranks()
        self.last_copied = self.listing() if checkpoint else {}

    def _restore_from(self, checkpoint: Path) -> None:
        """Copy a checkpoint's files into the folder, and on rank 0 begin to watch whether the script reads them.

        A checkpoint of format 1 holds the state of the metrics reader as a file, which is put into the trial's
        `resume`.
        """
        if self._is_first_on_node:
            not_the_scripts = shutil.ignore_patterns(format1_checkpoints.UNREPORTED_FILE, OUTPUT_SNAPSHOT)
            shutil.copytree(checkpoint, self.path, ignore=not_the_scripts, dirs_exist_ok=True)
        format1_state = format1_checkpoints.reader_state(checkpoint)
        if format1_state:
            self._trial.context.resume.reader_state = format1_state
        if self._trial.rank == 0:
            listing = self.listing()
            self._restored_files.watch(self.path, weights_in(listing) or listing)

    def was_read(self) -> bool | None:
        """Tell whether the script has read what was restored. Return None if that cannot be told."""
        return self._restored_files.was_read()

    def stop_watching(self) -> None:
        """Close the restored files that were watched for reads."""
        self._restored_files.close()

    def listing(self) -> Listing:
        """Return the files in the folder, or the spares while it is empty."""
        return list_files(self.path) or list_files(self.spares)

    def are_spares(self, listing: Listing) -> bool:
        """Tell whether a listing is that of the spares."""
        any_path = next(iter(listing), "")
        return any_path.startswith(f"{self.spares}{os.sep}")

    def drop_superseded_spares(self) -> None:
        """At a report, delete each old spare whose name differs from a new one's only in its numbers.

        So `epoch-2.pt` takes the place of `epoch-1.pt`. Otherwise every copy would hold all epochs.
        """
        previous = self._spares_at_last_report
        current = list_files(self.spares)
        self._spares_at_last_report = current
        new_paths = {path for path, stamp in current.items() if previous.get(path) != stamp}
        new_paths_without_numbers = {NUMBER.sub("", path) for path in new_paths}
        for path in current.keys() - new_paths:
            if NUMBER.sub("", path) in new_paths_without_numbers:
                Path(path).unlink(missing_ok=True)

    def drop_spares(self) -> None:
        """Delete all spares. Only the first rank on a node acts."""
        if self._is_first_on_node:
            shutil.rmtree(self.spares, ignore_errors=True)

    def newest_entry(self) -> Path:
        """Return the latest file or folder that the script can resume from, or the folder itself if it has none."""
        return newest_checkpoint(self.path, weights_in(list_files(self.path)))

    def holds_any(self, files: list[str]) -> bool:
        """Tell whether any of these files lies in the folder or among the spares."""
        roots = (self.path.resolve(), self.spares.resolve())
        return any(Path(file).resolve().is_relative_to(root) for file in files for root in roots)

    def copy_to(self, target: Path) -> None:
        """Copy the folder, or the spares while it is empty, into a checkpoint."""
        self.was_read()  # note any read by the script now, since the copy reads the files too
        self.last_copied = self.listing()
        if self._is_first_on_node and self.last_copied:
            source = self.spares if self.are_spares(self.last_copied) else self.path
            shutil.copytree(source, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
        self._restored_files.forget_reads()

    def clear(self) -> None:
        """Delete the folder and the spares. Only the first rank on a node acts."""
        self.drop_spares()
        if self._is_first_on_node:
            shutil.rmtree(self.path, ignore_errors=True)
