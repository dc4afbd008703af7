"""Tracks the steps at which other trials branch off from this one. Only rank 0's view counts.

A trial that would train the same first steps as this one can start from this one's checkpoint instead, which is called
branching off. A fork step is a step at which the driver wants such a checkpoint. To serve it is to save a checkpoint at
that step, or at the last chance before it.
"""

from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import ForkPoint
from orchestrator.trial.link import Link


class Forks:
    """Knows which fork steps the driver has asked for, and which of them a checkpoint has served.

    Attributes:
        asked: The fork steps that came with the assignment or with an answer.
        logs: How many logs this attempt has made.
        saves_all_state: This turns false once something acts on the trial that its checkpoints lack.
        serving: The fork steps of the checkpoint being written, or None if that is not for other trials.
    """

    def __init__(self, assignment: Assignment, link: Link) -> None:
        self.asked = set(assignment.fork_plan.steps)
        self.logs = 0
        self.saves_all_state = True
        self.serving: list[int] | None = None
        self._link = link
        self._forks_at = assignment.fork_plan.mode
        self._served: set[int] = set()
        self._last_offer_step = assignment.resume.step

    def due(self, step: int, at_report: bool) -> list[int]:
        """Return the fork steps for which this is the last chance to save, and note them as served.

        `at_report` says whether the caller is a report or a call between reports. A recipe serves fork steps at only
        one of the two, and the other gets an empty list. Code that can save only at its reports is assumed to make its
        next report after as many steps as lay between its last two.
        """
        if self._forks_at != ("reports" if at_report else "steps"):
            return []
        steps_to_next_offer = max(step - self._last_offer_step, 1) if at_report else 1
        self._last_offer_step = step
        unserved = (self.asked | self._link.forks()) - self._served
        due = sorted(fork for fork in unserved if step <= fork < step + steps_to_next_offer)
        self._served.update(due)
        return due

    def point(self, name: str, step: int, at_report: bool, has_files: bool) -> ForkPoint:
        """Describe the checkpoint being written, so that the driver knows whether other trials may start from it.

        `has_files` says that the trial has outputs or artifacts, which a branch would need too.
        """
        # The user's code need not resume after the step that it gave to a heartbeat.
        is_step_certain = at_report or self._forks_at == "steps"
        # Only a checkpoint that is written for other trials holds the trial's own files.
        holds_all_files = self.serving is not None or not has_files
        # A checkpoint from after the trainer's evaluation suits only trials that also match this one in the next step.
        follows_evaluation = at_report and self._forks_at == "steps"
        return ForkPoint(
            name=name,
            needs=step + 1 if follows_evaluation else step,
            open=is_step_certain and holds_all_files and self.saves_all_state,
            forks=self.serving or [],
            logs=self.logs,
        )
