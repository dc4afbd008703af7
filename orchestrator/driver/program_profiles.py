"""Collects what trials learn about the user's program, so that later trials start with that knowledge."""

from collections import defaultdict
from typing import Any

from orchestrator.core.records import Warned
from orchestrator.search.attempt import Attempt

ProgramId = tuple[str, ...]  # the identities of a trial's input files


class ProgramProfiles:
    """One profile for each program of a run. They are not stored, since each trial can find out the same, only later.

    A profile is a dict of JSON values, which the recipes fill in and read. The driver looks at two of its keys:
    `phases` gives the phase that each metric was read from, and `restarts` says that the program cannot resume.
    """

    def __init__(self) -> None:
        self._profiles: dict[ProgramId, dict[str, Any]] = defaultdict(dict)
        self._first_writer_by_path: dict[str, str] = {}

    def profile_of(self, attempt: Attempt) -> dict[str, Any]:
        """Return what is known of the program that an attempt runs."""
        program_id = tuple(input_file.identity for input_file in attempt.spec.inputs.values())
        return self._profiles[program_id]

    def update(self, attempt: Attempt, learned: dict[str, Any]) -> Warned | None:
        """Add what an attempt has learned to its program's profile.

        Return a warning if it read a metric from another phase than earlier trials did, since their scores cannot be
        compared. What the attempt has learned is then ignored, unless the earlier phase was "train". In that case it is
        taken over, so that later trials read the metric from an evaluation.
        """
        profile = self.profile_of(attempt)
        for metric, phase in learned.get("phases", {}).items():
            earlier_phase = profile.get("phases", {}).get(metric, phase)
            if earlier_phase != phase:
                if earlier_phase == "train":
                    profile.update(learned)
                return _mixed_phases_warning(attempt.id, metric, phase, earlier_phase)
        profile.update(learned)
        return None

    def can_pause(self, attempt: Attempt) -> bool:
        """Tell whether pausing would keep the attempt's work: it can save, and is not known to ignore checkpoints."""
        return attempt.saves and not self.profile_of(attempt).get("restarts")

    def note_write(self, attempt: Attempt, path: str) -> Warned | None:
        """Note that an attempt saved outside its own folder. Return a warning if another trial saved there before."""
        first_writer = self._first_writer_by_path.setdefault(path, attempt.id)
        if first_writer == attempt.id:
            return None
        advice = "Give the program {trial.folder} as its output folder, in `command` or under `params`."
        return Warned(id=attempt.id, text=f"Trials overwrite each other's {path}. {advice}", topic="shared output")


def _mixed_phases_warning(trial_id: str, metric: str, phase: str, earlier_phase: str) -> Warned:
    no_phase = "lines without a phase"
    text = (
        f"Trial {trial_id} has its {metric} from {phase or no_phase}, and earlier ones from "
        f"{earlier_phase or no_phase}. Their scores cannot be compared. Set `metrics.patterns`."
    )
    return Warned(id=trial_id, text=text, topic="phases")
