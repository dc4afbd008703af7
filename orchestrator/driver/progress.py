"""Shows a running sweep on standard error: as a live table on a terminal, and as plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from orchestrator.core.error_text import error_signature
from orchestrator.core.formatting import format_count, format_duration, format_params, format_table
from orchestrator.core.records import Evaluated, Record, Report, StateChange
from orchestrator.core.scoring.standing import ScoredTrial, score_trial
from orchestrator.core.trial_record import ENDED, STATES, TrialRecord
from orchestrator.core.values import format_value
from orchestrator.search.planner import Planner

log = logging.getLogger(__name__)
LEADERS_SHOWN = 5
METRICS_SHOWN = 4  # of an evaluation
STATUS_AFTER = 30.0  # seconds without a line, after which the log says how things stand
REDRAW_EVERY = 0.5  # seconds, plus one more for every TRIALS_PER_EXTRA_SECOND
TRIALS_PER_EXTRA_SECOND = 5000
LONG_TRIAL_REPORTS = 200  # a running trial with so many is scored again only at every RESCORE_EVERY reports
RESCORE_EVERY = 50


class _PaceOrigin(NamedTuple):
    """The moment from which the sweep's pace is measured, which is when its first slot was ready."""

    time: float
    trials_done: float


class Progress(logging.Handler):
    """The console of a run. The driver's loop only builds the view. Other threads draw it and print the log."""

    planner: Planner  # is set by `watch`

    def __init__(self, visible: bool = True) -> None:
        super().__init__()
        self.visible = visible
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._leaders: list[ScoredTrial] = []
        self._live: Live | None = None
        self._view = Group()
        self._errors_shown: set[str] = set()  # their signatures
        self._last_line_at = time.monotonic()
        self._last_drawn_at = time.monotonic()
        self._pace_origin: _PaceOrigin | None = None
        self._waiting_for = ""

    def emit(self, record: logging.LogRecord) -> None:
        """Print a line of the log: above the live table if there is one, and with the time if it goes to a file."""
        self._last_line_at = time.monotonic()
        message = record.getMessage()
        if record.levelno > logging.INFO:
            message = f"Warning: {message}"
        with contextlib.suppress(OSError):  # the loop notices a stream that has closed
            if self._live:
                self._console.print(message, soft_wrap=True)
            elif self.visible:
                timestamp = "" if sys.stderr.isatty() else time.strftime("%H:%M:%S ")
                print(timestamp + message, file=sys.stderr, flush=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._live:
                self._live.stop()
        super().close()

    def watch(self, planner: Planner) -> Callable[[Record], None]:
        """Show this planner's sweep from now on. Return the listener for the journal's records to come."""
        self.planner = planner
        self._leaders = []
        self._pace_origin = None
        for trial in planner.trials.values():
            self._update_leaders(trial.record)
        return self._on_record

    def _on_record(self, record: Record) -> None:
        """Keep the leaders up to date, and log the end of an attempt unless that is routine or the table shows it."""
        if not isinstance(record, Report | StateChange | Evaluated):
            return
        trial = self.planner.history.trials[record.id]
        self._update_leaders(trial)
        if isinstance(record, Evaluated) and (record.result["error"] or not self._live):
            log.info(self._describe_evaluation(record))
        if not isinstance(record, StateChange) or trial.reason in ("scheduler", "drain", "share"):
            return
        is_screened_out = trial.state == "pruned" and self.planner.spec.open_ended and self.planner.pauses
        if trial.error or not (self._live or is_screened_out):  # a search may screen hundreds
            log.info(self._describe_end(trial))

    def _update_leaders(self, trial: TrialRecord) -> None:
        """Score a trial again, and put it in its place among the leaders if it may win."""
        is_long_and_running = trial.state == "running" and len(trial.reports) >= LONG_TRIAL_REPORTS
        if is_long_and_running and len(trial.reports) % RESCORE_EVERY != 0:
            return
        candidates = [leader for leader in self._leaders if leader.trial is not trial]
        candidates.append(score_trial(trial, self.planner.objectives))
        contenders = [candidate for candidate in candidates if candidate.may_win]
        contenders.sort(key=lambda contender: contender.sort_key)
        grid = self.planner.spec.replicates.grid
        if grid.blocks:  # only the best of each is shown, since their scores do not compare
            best_by_block = {grid.block_of(contender.trial): contender for contender in reversed(contenders)}
            contenders = [best_by_block[block] for block in sorted(best_by_block)]
        self._leaders = contenders[:LEADERS_SHOWN]

    def _describe_end(self, trial: TrialRecord) -> str:
        """Return the line for a trial that has left its slot. Each kind of error is given in full only once."""
        objectives = self.planner.objectives
        line = f"{trial.id} {trial.state}"
        for metric, score in score_trial(trial, objectives).scores(objectives).items():
            line += f" {metric}={format_value(score)}"
        line += f" in {format_duration(trial.seconds)}  {_describe_params(trial)}"
        return (line + self._describe_error(trial.error)).rstrip()

    def _describe_evaluation(self, record: Evaluated) -> str:
        result = record.result
        metrics = list(result["metrics"].items())[:METRICS_SHOWN]
        found = "".join(f" {metric}={format_value(value)}" for metric, value in metrics)
        ending = f"failed its evaluation {result['name']}" if result["error"] else f"evaluated{found}"
        return f"{record.id} {ending} in {format_duration(result['seconds'])}{self._describe_error(result['error'])}"

    def _describe_error(self, error: str | None) -> str:
        if not error:
            return ""
        signature = error_signature(error)
        if signature in self._errors_shown:
            return "  (for a cause shown above)"
        self._errors_shown.add(signature)
        return "\n    " + error.replace("\n", "\n    ")

    def tick(self, slots: int, waiting_for: str) -> None:
        """Refresh the live table, or without a terminal log the status after a quiet spell.

        `slots` is the number of worker groups that are idle or busy. `waiting_for` is the group that the sweep lacks
        because others hold the cluster, if there is one.
        """
        self._waiting_for = waiting_for
        now = time.monotonic()
        can_draw = self.visible and self._console.is_terminal and not self._console.is_jupyter
        if can_draw:
            redraw_interval = REDRAW_EVERY + len(self.planner.trials) / TRIALS_PER_EXTRA_SECOND
            if now - self._last_drawn_at > redraw_interval:
                self._last_drawn_at = now
                self._draw(slots)
        elif now - self._last_line_at > STATUS_AFTER:
            self._last_line_at = now
            log.info(self._status(slots))

    def _draw(self, slots: int) -> None:
        """Build the view anew, and start the thread that draws it if that is not running yet."""
        self._view = Group(Text(self._status(slots), style="bold"), *self._leader_table())
        if not self._live:
            self._live = Live(
                console=self._console,
                get_renderable=lambda: self._view,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=2,
            )
            self._live.start()

    def _status(self, slots: int) -> str:
        """Return one line with the number of trials in each state, the busy slots and the time left."""
        records = [trial.record for trial in self.planner.trials.values()]
        counts = Counter(record.state for record in records)
        is_open_ended = self.planner.spec.open_ended
        total = len(records) if is_open_ended else max(self.planner.spec.total, len(records))
        counts["pending"] += total - len(records)
        tally = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])
        evaluating = self.planner.evaluations.under_way
        if evaluating:
            tally += f", {format_count(evaluating, 'evaluation')} under way"
        if not slots and self._waiting_for:
            return f"{tally}. Waiting for {self._waiting_for}, which others hold."
        if not slots:
            return f"{tally}. Starting workers."
        busy_slots = min(counts["running"] + evaluating, max(slots, counts["running"]))
        if is_open_ended:
            spent = f"{self.planner.spent_runs:,.1f} of at most {self.planner.spec.search_runs:,} whole runs spent"
            return f"{tally}. {busy_slots} of {slots} slots busy. It goes on until more is not worth it: {spent}."
        trials_done = float(counts["failed"] + sum(counts[state] for state in ENDED))
        if self.planner.spec.recipe.knows_run_length:  # so a trial's progress is the fraction of it that is done
            trials_done += sum(record.progress for record in records if record.state in ("running", "paused"))
        seconds_left = self._estimate_seconds_left(trials_done, total)
        time_left = "" if seconds_left is None else f", about {format_duration(seconds_left)} left"
        return f"{tally}. {busy_slots} of {slots} slots busy{time_left}."

    def _estimate_seconds_left(self, trials_done: float, total: int) -> float | None:
        """Return the time that the remaining trials take at the pace since the first call, if there is any pace yet."""
        if self._pace_origin is None:
            self._pace_origin = _PaceOrigin(time=time.monotonic(), trials_done=trials_done)
        origin = self._pace_origin
        if trials_done <= origin.trials_done:
            return None
        return (time.monotonic() - origin.time) * (total - trials_done) / (trials_done - origin.trials_done)

    def _leader_table(self) -> list[Text]:
        """Return the lines of the table of the best trials, or none before any has a score."""
        if not self._leaders:
            return []
        objectives = self.planner.objectives
        header = ["leader", "state", *(objective.metric for objective in objectives), "params"]
        rows = []
        for leader in self._leaders:
            scores = [format_value(score) for score in leader.scores(objectives).values()]
            rows.append([leader.trial.id, leader.trial.state, *scores, _describe_params(leader.trial)])
        return [Text(line, no_wrap=True, overflow="ellipsis") for line in format_table(header, rows).splitlines()]


def _describe_params(trial: TrialRecord) -> str:
    """Return the trial's values of the axes, which are the latest that PBT gave it if it did."""
    if not trial.changes:
        return format_params(trial.params)
    latest = trial.changes[-1]
    return f"{format_params(latest['params'])} (changed at step {latest['step']})"
