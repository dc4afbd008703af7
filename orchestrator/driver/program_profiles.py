"""Collects what trials learn about the user's program, so that later trials start with that knowledge."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from orchestrator.core.history import History
from orchestrator.core.records import Note, Warned
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest
from orchestrator.search.attempt import Attempt
from orchestrator.search.candidate import Candidate
from orchestrator.spec.trials import TrialSpec

ProgramId = tuple[str, ...]  # the identities of a trial's input files


class ProgramProfiles:
    """One profile for each program of a run.

    A profile is a dict of JSON values, which the recipes fill in and read. The driver looks only at `restarts`,
    which says that the program cannot resume. That is stored, since finding it out costs training. Each trial can find
    out the rest, only later. `series` is filled in by the driver (see `series_choices`).
    """

    def __init__(self) -> None:
        self._profiles: dict[ProgramId, dict[str, Any]] = defaultdict(dict)
        self._first_writer_by_path: dict[str, str] = {}

    def recall(self, trials: Iterable[Candidate], history: History) -> None:
        """Take over what the sweep's trials have found out in earlier runs, unless their settings have changed."""
        for trial in trials:
            notes = history.notes.get(trial.record.id, [])
            restarted_under = [note["restarts_under"] for note in notes if "restarts_under" in note]
            if restarted_under and _settings_digest(trial.record) in restarted_under:
                self._profiles[_program_id(trial.spec)]["restarts"] = True

    def profile_of(self, attempt: Attempt) -> dict[str, Any]:
        """Return what is known of the program that an attempt runs."""
        return self._profiles[_program_id(attempt.spec)]

    def update(self, attempt: Attempt, learned: dict[str, Any]) -> None:
        """Add what an attempt has learned to its program's profile."""
        self.profile_of(attempt).update(learned)

    def can_pause(self, attempt: Attempt) -> bool:
        """Tell whether pausing would keep the attempt's work: it can save, and is not known to ignore checkpoints."""
        return attempt.saves and attempt.resumes and not self.profile_of(attempt).get("restarts")

    def must_start_over(self, attempt: Attempt) -> bool:
        """Tell whether a scheduler has changed the trial's values in mid-run, although its program cannot resume.

        Its record would then name weights and values that did not train it, so it must run anew under its first values.
        """
        return bool(attempt.trial.record.changes and self.profile_of(attempt).get("restarts"))

    def unchanged_values_warning(self, attempt: Attempt, scheduler: str) -> Warned | None:
        """Return a warning for a trial that has completed under `pbt` or `replay`, if it could not be paused."""
        if self.can_pause(attempt):
            return None
        text = (
            f"{scheduler} cannot change the values of a program that does not resume, so each such trial runs once "
            "under its own. A function must give `save` to trial.report and go on from trial.checkpoint, and a script "
            "must save into {trial.checkpoint} and go on from there."
        )
        return Warned(id=attempt.id, text=text, topic="cannot resume")

    def note_write(self, attempt: Attempt, path: str) -> Warned | None:
        """Note that an attempt saved outside its own folder. Return a warning if another trial saved there before."""
        first_writer = self._first_writer_by_path.setdefault(path, attempt.id)
        if first_writer == attempt.id:
            return None
        advice = "Give the program {trial.folder} as its output folder, in `command` or under `params`."
        return Warned(id=attempt.id, text=f"Trials overwrite each other's {path}. {advice}", topic="shared output")


def restart_note(record: TrialRecord) -> Note:
    """Return the note from which later runs recall that the trial's program cannot resume."""
    return Note(id=record.id, facts={"restarts_under": _settings_digest(record)})


def _program_id(trial: TrialSpec) -> ProgramId:
    return tuple(input_file.identity for input_file in trial.inputs.values())


def _settings_digest(record: TrialRecord) -> str:
    """Return a digest of all the trial's keys. Some decide whether it resumes and yet do not count in its id."""
    return digest(record.config)
