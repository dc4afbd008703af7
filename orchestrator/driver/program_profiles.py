"""What one run learns of the users' programs by comparing their trials."""

from collections import defaultdict
from typing import Any

from orchestrator.core.records import Warned
from orchestrator.search.attempt import Attempt


class ProgramProfiles:
    """They are not stored. Each trial can find them out by itself, only later."""

    def __init__(self) -> None:
        self._habits: dict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
        self._writers: dict[str, str] = {}

    def of(self, attempt: Attempt) -> dict[str, Any]:
        return self._habits[tuple(found.identity for found in attempt.spec.inputs.values())]

    def learn(self, attempt: Attempt, habits: dict[str, Any]) -> Warned | None:
        """Trials that end with their objective from different phases cannot be compared."""
        known = self.of(attempt)
        for name, phase in habits.get("phases", {}).items():
            if (usual := known.get("phases", {}).get(name, phase)) != phase:
                if usual == "train":  # later trials are held to the evaluation
                    known.update(habits)
                one, other = (x or "lines without a phase" for x in (phase, usual))
                said = f"Trial {attempt.id} has its {name} from {one}, and earlier ones from {other}."
                return Warned(attempt.id, f"{said} Their scores cannot be compared. Set `metrics.patterns`.", "phases")
        known.update(habits)
        return None

    def can_pause(self, attempt: Attempt) -> bool:
        return attempt.saves and not self.of(attempt).get("restarts")

    def wrote(self, attempt: Attempt, path: str) -> Warned | None:
        if self._writers.setdefault(path, attempt.id) == attempt.id:
            return None
        advice = "Give the program {trial.folder} as its output folder, in `command` or under `params`."
        return Warned(attempt.id, f"Trials overwrite each other's {path}. {advice}", "shared output")
