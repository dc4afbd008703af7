"""Follows the choice among one objective's series while a program runs, and settles it when the program ends.

A scheduler needs reports before the end. So the likeliest series so far is reported, and is taken back if another
turns out to count. The program's profile tells later trials which series that was, and they wait for it.
"""

from collections.abc import Mapping
from typing import Any

from orchestrator.core.series import REPEAT, SeriesChoice, SeriesRow
from orchestrator.recipes.capture.advice import shorten
from orchestrator.recipes.capture.candidates import Candidate, candidates_in, ends_with_its_mean, further_candidates
from orchestrator.recipes.capture.choice import Choice, choose
from orchestrator.recipes.capture.readings import BAR, OTHER_RUN, UNNAMED, Label
from orchestrator.recipes.capture.series import Series, SeriesTable, as_stored
from orchestrator.recipes.capture.summary import Value, is_mean_of
from orchestrator.recipes.capture.trust import Trust

LAST_RESORT = (BAR, OTHER_RUN)  # these shapes wait until the end, unless an earlier trial had nothing better
MAX_RUNS_LISTED = 3  # of one kind
MAX_SERIES_LISTED = 12
MAX_SERIES_FOLLOWED = 12  # a series that begins after so many is first looked at when the program ends


class Selection:
    """The series of one objective, and the one that is reported.

    Attributes:
        current: The candidate that is reported so far, if any is.
        members: The indexes of its series.
        is_doubtful: Whether another series may well take its place.
        awaited_source: A source that the program has shown that it will use. Less trusted ones wait for the end.
        may_be_overruled: Whether the program seems to return its score, which would take the place of any series.
    """

    def __init__(self, objective: str, picked: str, trust: Trust, scored_by: str, known: Mapping[str, Any]) -> None:
        """`picked` is `objective.series`, or "". `known` is what earlier trials have shown of this objective."""
        self.objective = objective
        self.table = SeriesTable()
        self.current: Candidate | None = None
        self.members: frozenset[int] = frozenset()
        self.is_doubtful = False
        self.awaited_source: str | None = None
        self.may_be_overruled = False
        self._picked = picked
        self._trust = trust
        self._scored_by = scored_by
        self._confirmed: str = known.get("counted", "")
        self._passed_over: Mapping[str, str] = known.get("passed_over", {})  # the reason, by the series' name
        self._ends_with_mean: bool | None = known.get("ends_with_mean")
        self._beaten: set[str] = set()  # the series that have given way while the program ran
        self._resumed_label: Label | None = None

    def resume(self, reader_state: Mapping[str, Any]) -> None:
        """Go on with the series that a checkpoint's reports came from."""
        for stored in reader_state.get("series", {}).get(self.objective, ()):
            self.table.restore(stored)
        if self.table.series:
            self.take(candidates_in(self.table, has_ended=False)[0])
            self._confirmed = self.table.series[0].name
            self._resumed_label = self.table.series[0].label
        elif self.objective in reader_state.get("streams", {}):  # format 2 has only the source and the phase
            source, _, phase = reader_state["streams"][self.objective]
            self._resumed_label = Label(source=source, phase=phase)

    def reader_state(self) -> list[dict[str, object]]:
        """Return what `resume` needs."""
        return [as_stored(self.current.members[0])] if self.current else []

    def take(self, candidate: Candidate | None) -> None:
        """Make a candidate the one that is reported."""
        self.current = candidate
        self.members = frozenset(series.index for series in candidate.members) if candidate else frozenset()

    def is_news(self, series: Series) -> bool:
        """Tell whether the latest value of a series may change the choice. Its first few may, and then ever fewer."""
        count = series.summary.count
        if count > 3 and count & (count - 1):  # it is no power of two
            return False
        is_later_run = len(series.kind.runs) > MAX_RUNS_LISTED and series.run is not series.kind.runs[0]
        is_followed = not is_later_run and len({other.kind for other in self.table.series}) <= MAX_SERIES_FOLLOWED
        return is_followed or bool(self._picked)

    def likeliest(self) -> Candidate | None:
        """Return the candidate to report while the program runs, or None to wait."""
        if self._picked:
            candidates = candidates_in(self.table, has_ended=False)
            named = self._named(self._picked, candidates)
            return named if named and named.is_whole_series else self.current
        choice = choose(self.table, self.objective, self._trust, has_ended=False)
        contenders = choice.contenders
        best = min(contenders, key=self._preference, default=None)
        if best is None or self._must_wait(best) or self._is_only_ahead(best):
            return self.current
        self._beaten.update(choice.set_aside)
        may_be_a_part = best.run.part.startswith("fold") or best.label.rank > 0
        may_give_way = len(contenders) > 1 or may_be_a_part or best.phase == "train" or self.may_be_overruled
        self.is_doubtful = may_give_way and best.name != self._confirmed
        return best

    def _is_only_ahead(self, candidate: Candidate) -> bool:
        """Tell whether a series that has given way before leads only because the reported one is about to catch up."""
        if candidate.name not in self._beaten or not self.current or candidate.name == self.current.name:
            return False
        return candidate.summary.count == self.current.members[0].summary.count + 1

    def _preference(self, candidate: Candidate) -> tuple[object, ...]:
        """Return a key that sorts the contenders. A change of series loses the weights so far, so it is put off."""
        is_curve = candidate.summary.count > 1
        is_current = self.current is not None and self.current.name == candidate.name
        is_first_of_kind = candidate.run is candidate.kind.runs[0] and not candidate.members[0].turn
        return (
            candidate.name != self._confirmed,
            not is_first_of_kind,
            not is_curve,
            self._trust.rank(candidate.label),
            not is_current if is_curve else -candidate.index,
        )

    def _must_wait(self, candidate: Candidate) -> bool:
        """Tell whether a better series is expected."""
        label = candidate.label
        if candidate.name == self._confirmed:
            return False
        if self._resumed_label and not self.current:
            return (label.source, label.phase) != (self._resumed_label.source, self._resumed_label.phase)
        if self.awaited_source is not None and not self._confirmed:
            sources = self._trust.sources
            if self.awaited_source not in sources or sources.index(self.awaited_source) < sources.index(label.source):
                return True
        return candidate.name in self._passed_over or label.shape in LAST_RESORT

    def settle(self) -> tuple[Candidate | None, Choice]:
        """Return the candidate to report now that the program has ended, and the choice that the rules have made.

        If neither the rules nor the user name one, the likeliest is returned. The driver then gives it no score.
        """
        choice = choose(self.table, self.objective, self._trust, has_ended=True, ends_with_mean=self._ends_with_mean)
        confirmed = next((candidate for candidate in choice.contenders if candidate.name == self._confirmed), None)
        if confirmed and all(self._gives_way(other, confirmed) for other in choice.contenders):
            choice.contenders = [confirmed]
        contenders = {candidate.name: candidate for candidate in choice.contenders}
        picked = contenders.get(self._picked) or self._named(self._picked, choice.candidates)
        return picked or min(choice.contenders, key=self._preference, default=None), choice

    def _gives_way(self, other: Candidate, confirmed: Candidate) -> bool:
        """Tell whether a rival was set aside before, in a trial that showed more or before the checkpoint."""
        is_after_resume = self._resumed_label is not None and other.label.source != confirmed.label.source
        return other is confirmed or is_after_resume or self._passed_over.get(other.name, REPEAT) != REPEAT

    def is_return_to_best(self, label: Label, value: Value) -> bool:
        """Tell whether an evaluation gives the curve's best value again, as after loading the best weights."""
        if not self.current or self.current.label != label:
            return False
        summary = self.current.members[0].summary
        return value.matches(summary.score(self._scored_by)) and not value.matches(summary.last)

    def is_closed_by(self, value: Value) -> bool:
        """Tell whether a value is the last or the best of the curve that counts, and not the mean of its values."""
        candidate, choice = self.settle()
        if not candidate or not (self._picked or choice.evident):
            return False
        summary = candidate.summary
        is_their_mean = not summary.is_flat and is_mean_of(value, summary.earliest)
        return bool(self._picked) or (summary.ends_or_peaks_at(value) and not is_their_mean)

    def accounts_for(self, value: Value) -> bool:
        """Tell whether a value is the last, the best or the mean of some series, or the mean of the series' scores."""
        summaries = [series.summary for series in self.table.series]
        scores = [summary.score(self._scored_by) for summary in summaries]
        if is_mean_of(value, scores) or is_mean_of(value, [summary.last for summary in summaries]):
            return True
        return any(summary.ends_or_peaks_at(value) or is_mean_of(value, summary.earliest) for summary in summaries)

    def overruled_by(self, name: str) -> SeriesChoice:
        """Return the choice as the ledger records it, if the score has come in another way, which has this name."""
        rows = self.described(choose(self.table, self.objective, self._trust, has_ended=True))["series"]
        for row in rows:
            row["reason"] = "not what the function returns"
        return SeriesChoice(counted=name, evident=name, has_ended=True, series=rows)

    def _named(self, name: str, candidates: list[Candidate]) -> Candidate | None:
        if not name:
            return None
        further = further_candidates(candidates, self._scored_by)
        return next((candidate for candidate in (*candidates, *further) if candidate.name == name), None)

    def listed(self, choice: Choice) -> list[Candidate]:
        """Return the candidates that users are shown: the contenders first, and only a few runs of each kind."""
        contenders = {candidate.name: candidate for candidate in choice.contenders}
        shown = [
            contenders.get(candidate.name, candidate)
            for candidate in choice.candidates
            if candidate.run in candidate.kind.runs[:MAX_RUNS_LISTED] or candidate.run is candidate.kind.runs[-1]
        ]
        shown = [candidate for candidate in shown if candidate.label.shape != UNNAMED or candidate.name in contenders]
        shown.sort(key=lambda candidate: candidate.name in choice.set_aside)
        shown = shown[:MAX_SERIES_LISTED]
        rival_kinds = {candidate.kind for candidate in shown if candidate.name in contenders}
        rival_series = [candidate for candidate in choice.candidates if candidate.kind in rival_kinds]
        shown += further_candidates(rival_series, self._scored_by, only_useful=True)
        if self.current and all(candidate.name != self.current.name for candidate in shown):
            shown.append(self.current)
        return shown

    def described(self, choice: Choice | None, stored: frozenset[str] = frozenset()) -> SeriesChoice:
        """Return the choice as the ledger records it. Without a final `choice`, the program was stopped early.

        `stored` are the names of the candidates whose values are kept in the store.
        """
        counted = self.current.name if self.current else ""
        if choice is None:
            evident = "" if self._picked else counted
            return SeriesChoice(counted=counted, evident=evident, has_ended=False, series=[])
        rows = []
        for candidate in self.listed(choice):
            row = SeriesRow(
                name=candidate.name,
                count=candidate.summary.count,
                last=f"{candidate.summary.last.number:.6g}",
                sample=shorten(candidate.members[0].sample),
                reason=choice.set_aside.get(candidate.name, ""),
                is_stored=candidate.name in stored,
            )
            rows.append(row)
        evident = choice.evident.name if choice.evident else ""
        described = SeriesChoice(counted=counted, evident=evident, has_ended=True, series=rows)
        if choice.evident:
            ends_with_mean = ends_with_its_mean(choice.evident.members[0].summary.earliest)
            if ends_with_mean is not None:
                described["ends_with_mean"] = not choice.evident.is_whole_series
        return described
