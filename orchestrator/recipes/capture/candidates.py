"""Lists the candidates for an objective's curve. Each has a name that `objective.series` can pick.

Most candidates are one series as it is. The others join several series, or are a single value that stands for a mean.
"""

import dataclasses
from dataclasses import dataclass

from orchestrator.recipes.capture.readings import OUTPUT, Label
from orchestrator.recipes.capture.series import Kind, Run, Series, SeriesTable
from orchestrator.recipes.capture.summary import Summary, Value, is_mean_of

# A series' own last value is taken for the mean of the earlier ones only if there are so many of those. With fewer or
# more, a learning curve would too often end at its mean by chance.
FEWEST_FOLDS = 3
MOST_FOLDS = 50
ROUNDINGS_IN_SPREAD = 50  # for the same reason, the values must lie this far apart, compared with their rounding


@dataclass(eq=False)
class Candidate:
    """Values that could be a trial's reports of an objective."""

    name: str
    members: list[Series]  # the first is the one that it is named after
    summary: Summary
    phase: str
    single_value: float | None = None  # if set, it is this value alone, and not all of its members' values
    is_mean: bool = False  # it is one value that stands for several folds or runs
    family: list["Candidate"] = dataclasses.field(default_factory=list)  # all candidates of its table, itself too

    @property
    def kind(self) -> Kind:
        """The kind of line or call that gave it."""
        return self.members[0].kind

    @property
    def run(self) -> Run:
        """The part or the run of that kind."""
        return self.members[0].run

    @property
    def label(self) -> Label:
        """How its values were given."""
        return self.kind.label

    @property
    def index(self) -> int:
        """Its place among the candidates, in the order of their first values."""
        return self.members[0].index

    @property
    def has_epoch(self) -> bool:
        """Whether its lines name their epoch."""
        return self.run.has_epoch

    @property
    def counts_epochs(self) -> bool:
        """Whether its lines or their headings name epochs, so that its values are no folds."""
        return self.run.has_epoch or self.run.heading_epoch is not None

    @property
    def has_siblings(self) -> bool:
        """Whether it is one of several parts or runs of its kind."""
        return len(self.kind.runs) > 1

    @property
    def is_whole_series(self) -> bool:
        """Whether it has every value of its members."""
        return self.single_value is None

    def repeats(self, other: "Candidate") -> bool:
        """Tell whether each of its values was the last, the lowest or the highest that the other had given by then."""
        return any(member in self.members[0].repeats for member in other.members)


def candidates_in(table: SeriesTable, has_ended: bool, ends_with_mean: bool | None = None) -> list[Candidate]:
    """Return one candidate for each series. The turns of a run make one curve together if they are only its batches.

    `has_ended` says that the program has given all its values. `ends_with_mean` says whether earlier trials' curves
    have ended with their means, if they have shown that.
    """
    candidates: list[Candidate] = []
    for series in table.series:
        run = series.run
        if not _has_one_curve(run, has_ended):
            candidates.append(_candidate_of(series.name, [series]))
        elif series.turn == 0:
            candidates.append(_candidate_of(run.name, run.turns))
    if has_ended and ends_with_mean is not False:
        candidates = [_closing_mean(candidate, bool(ends_with_mean)) or candidate for candidate in candidates]
    for candidate in candidates:
        candidate.family = candidates
    return candidates


def further_candidates(candidates: list[Candidate], scored_by: str, only_useful: bool = False) -> list[Candidate]:
    """Return the candidates that count only if the user picks them: the mean of a kind's runs, and all as one curve.

    With `only_useful`, those are left out that would be no different from a kind's only series.
    """
    by_kind: dict[Kind, list[Candidate]] = {}
    for candidate in candidates:
        by_kind.setdefault(candidate.kind, []).append(candidate)
    further: list[Candidate] = []
    for kind, siblings in by_kind.items():
        members = [member for candidate in siblings for member in candidate.members]
        if len(kind.runs) > 1 or not only_useful:
            mean = sum(candidate.summary.score(scored_by).number for candidate in siblings) / len(siblings)
            further.append(_single_value(f"{kind.name}.mean", members, Value(mean)))
        if len(siblings) > 1 or not siblings[0].is_whole_series or not only_useful:
            further.append(_candidate_of(f"{kind.name}.all", members))
    return further


def joined(candidate: Candidate, other: Candidate) -> Candidate:
    """Return a candidate with another's values added, under its own name."""
    return dataclasses.replace(candidate, members=[*candidate.members, *other.members])


def _has_one_curve(run: Run, has_ended: bool) -> bool:
    """Tell whether the several values that a run gives at each position follow each other in one curve."""
    names_one_step = not run.stride and not run.has_epoch and run.turns[0].label.source == OUTPUT
    return run.has_batches or (has_ended and names_one_step)


def _candidate_of(name: str, members: list[Series]) -> Candidate:
    summary = members[0].summary
    if len(members) > 1:
        summary = Summary()
        for member in members:
            for value in (member.summary.first, member.summary.lowest, member.summary.highest):
                summary.add(value)
        summary.add(members[-1].run.turns[members[-1].run.turn].summary.last)
        summary.count = sum(member.summary.count for member in members)
    return Candidate(name=name, members=list(members), summary=summary, phase=members[0].label.phase)


def _single_value(name: str, members: list[Series], value: Value) -> Candidate:
    summary = Summary()
    summary.add(value)
    phase = members[0].label.phase
    return Candidate(name=name, members=members, summary=summary, phase=phase, single_value=value.number, is_mean=True)


def _closing_mean(candidate: Candidate, is_expected: bool) -> Candidate | None:
    """Return a candidate's last value alone, if that is the mean of the earlier ones, which must then be folds."""
    summary = candidate.summary
    counts_on = candidate.label.source == OUTPUT and candidate.run.stride > 0  # its last line is one more step
    if counts_on or candidate.counts_epochs or candidate.has_siblings or len(candidate.members) > 1:
        return None
    shown = ends_with_its_mean(summary.earliest) if len(summary.earliest) == summary.count else False
    is_too_close_to_tell = shown is None and is_mean_of(summary.last, summary.earliest[:-1])
    if shown or (is_expected and is_too_close_to_tell):
        return _single_value(candidate.name, candidate.members, summary.last)
    return None


def ends_with_its_mean(values: list[Value]) -> bool | None:
    """Tell whether the last of some values is the mean of the earlier ones, or return None if chance may make it so."""
    *earlier, last = values
    if len(earlier) < FEWEST_FOLDS:
        return None
    if len(earlier) > MOST_FOLDS or not is_mean_of(last, earlier):
        return False
    numbers = [value.number for value in earlier]
    return True if max(numbers) - min(numbers) > ROUNDINGS_IN_SPREAD * last.rounding else None
