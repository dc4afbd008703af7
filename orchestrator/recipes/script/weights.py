"""Tells the driver which of a script's reports have weights, and stores what the script has saved at its end."""

import enum
import math
from pathlib import Path

from orchestrator.core.errors import NoObjective
from orchestrator.core.evaluation import NO_WEIGHTS
from orchestrator.core.records import Unsaved
from orchestrator.recipes.capture.evaluations import Evaluation
from orchestrator.recipes.capture.final_model import store_final_weights
from orchestrator.recipes.capture.listing import Listing
from orchestrator.recipes.script.checkpoints import weights_in
from orchestrator.recipes.script.saved_reports import MadeReport
from orchestrator.recipes.script.watcher import ScriptState, ScriptWatcher
from orchestrator.trial.ranks import HEARTBEAT
from orchestrator.trial.trial import Trial


class _FinalSave(enum.IntEnum):
    """What a script has saved at its end. The values are integers, since that is what ranks can exchange cheaply."""

    NOTHING = 0  # that its reports lack
    IN_CHECKPOINT_FOLDER = 1
    IN_TRIAL_FOLDER = 2


class ScriptWeights:
    """Ties one attempt's weights to its reports. Only rank 0 knows the reports, and it decides for all ranks."""

    def __init__(self, trial: Trial, watcher: ScriptWatcher) -> None:
        self._trial = trial
        self._context = trial.context
        self._watcher = watcher
        self._saved_reports = watcher.saved_reports
        self._weights_at_last_report: Listing = weights_in(watcher.listing)
        self._has_told_unsaved = False

    def note_report(self, evaluation: Evaluation) -> None:
        """On rank 0, take note of the evaluation that is about to be reported."""
        reader = self._watcher.reader
        settled = None if reader.curve.evaluations.waiting else reader.settled
        weights = weights_in(self._watcher.listing)
        loop_saved = bool(settled["saved"]) if settled else None
        self._context.saver.has_new_weights = bool(loop_saved) or weights != self._weights_at_last_report
        self._weights_at_last_report = weights
        value = evaluation.metrics.get(self._context.judging.objectives[0], math.nan)
        place = self._context.position.reports
        self._saved_reports.reports.append(MadeReport(place=place, value=value, loop_saved=loop_saved))

    def forget_reports(self) -> None:
        """Drop the reports, since they have been taken back."""
        self._saved_reports.reports.clear()

    def tell_unsaved(self) -> bool:
        """Tell the driver once which reports have no weights, and return whether there are any."""
        if self._has_told_unsaved:
            return False
        self._has_told_unsaved = True
        places = self._saved_reports.unsaved(finished=self._watcher.state == ScriptState.SUCCEEDED)
        if places:
            self._context.tell(Unsaved(id=self._context.id, reports=places))
        return bool(places)

    def store_final_save(self) -> None:
        """Store what a script that has ended well has saved at its end, if that can give its score.

        Every rank calls this. It raises NoObjective if evaluations are to give the score, and there are no weights.
        """
        self._watcher.list_folder()
        is_only_save = self._saved_reports.has_saved_only_at_end()
        own_finding = self._find_final_save(is_only_save) if self._trial.rank == 0 else _FinalSave.NOTHING
        place = self._context.ranks.agree(HEARTBEAT, [int(own_finding)])[0][0]
        if place == _FinalSave.NOTHING and not self._context.judging.objectives:
            raise NoObjective(NO_WEIGHTS)
        if place == _FinalSave.NOTHING:
            return
        copy = self._copy_models if place == _FinalSave.IN_TRIAL_FOLDER else self._watcher.folder.copy_to
        is_best_state = self._saved_reports.is_best_state
        store_final_weights(self._trial, copy, is_only_save=is_only_save, is_best_state=is_best_state)

    def _find_final_save(self, is_only_save: bool) -> _FinalSave:
        """On rank 0, tell where the weights lie that the script has saved at its end."""
        listing = self._watcher.listing
        weights = weights_in(listing)
        is_unchanged = weights == self._weights_at_last_report
        if not is_only_save:
            # A last save may give the score only where other reports have none.
            return _FinalSave.IN_CHECKPOINT_FOLDER if self.tell_unsaved() and not is_unchanged else _FinalSave.NOTHING
        self._has_told_unsaved = True  # the driver marks all reports but one
        if weights and is_unchanged and self._context.position.reports == 1:  # its one report has offered them
            return _FinalSave.NOTHING
        if weights and not self._watcher.folder.are_spares(listing):
            return _FinalSave.IN_CHECKPOINT_FOLDER
        if self._saved_reports.models.find():
            return _FinalSave.IN_TRIAL_FOLDER
        if weights:
            return _FinalSave.IN_CHECKPOINT_FOLDER
        return _FinalSave.NOTHING if self._context.judging.objectives else self._find_any_files()

    def _find_any_files(self) -> _FinalSave:
        """Tell where a script whose weights are certain to be needed has written anything that may be those."""
        if self._watcher.listing:
            return _FinalSave.IN_CHECKPOINT_FOLDER
        return _FinalSave.IN_TRIAL_FOLDER if self._saved_reports.models.find_any() else _FinalSave.NOTHING

    def _copy_models(self, target: Path) -> None:
        if self._context.ranks.local_rank == 0:
            self._saved_reports.models.copy_to(target)
