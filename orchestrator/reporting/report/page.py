"""Puts a sweep's answer, its figures and the table of its trials into the report's page."""

import importlib.resources
import itertools
import json
import re
import urllib.parse
from collections.abc import Sequence
from functools import cached_property
from html import escape
from pathlib import Path

from orchestrator.analysis import importance
from orchestrator.analysis.failures import BAD_STATES
from orchestrator.analysis.size_effects import SizeEffects, size_effects
from orchestrator.analysis.sweep_analysis import Analysis, stopped_early
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import Table, format_count
from orchestrator.core.values import json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import findings, fit_text, html, tables, transfer_text
from orchestrator.reporting.report import comparisons, curves, parallel, scaling, shared_steps, space, timeline
from orchestrator.reporting.report.drawing import Figure, sample
from orchestrator.reporting.report.scales import ParamScale
from orchestrator.reporting.report.trial_table import trial_table

# Beyond these limits, more marks make a figure slower and no clearer. The last table always has every trial.
MAX_CURVES = 200
MAX_POINTS = 1500
MAX_PARALLEL_LINES = 300
MAX_ROWS = 25
MAX_CELL_ROWS = 200
MAX_BLOCKS = 8
MAX_TREE_ROWS = 60
MAX_AXES = 24
MAX_OBJECTIVE_PAIRS = 6

ROUGH_IMPORTANCE_BELOW = 4 * importance.MIN_CONFIGURATIONS
FIRST_VALUES_NOTE = "A trial whose values changed in mid-run is drawn at its first ones."
PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}")  # in page.html


def write(outcome: SweepOutcome, to: Path) -> Path:
    """Write a sweep's report, and return its absolute path. Only an HTML file is ever overwritten.

    Raises SpecError if `to` is a folder or another kind of file, or cannot be written.
    """
    path = to.expanduser().absolute()
    is_other_file = path.exists() and path.suffix.lower() not in (".html", ".htm")
    if path.is_dir() or is_other_file:
        raise SpecError(f"{to} exists and is not an HTML file. Name one such as report.html.")
    text = Page(outcome).render()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise SpecError(f"{to} cannot be written: {error.strerror or error}.") from None
    return path


class Page:
    """The report of one sweep. Each `add_` method appends its section, if the sweep has anything to show there.

    Attributes:
        sections: The HTML of each section so far, by its title.
        figures: The figures so far. The page's script draws them into the sections' empty plots, in order.
    """

    def __init__(self, outcome: SweepOutcome) -> None:
        self.sections: dict[str, str] = {}
        self.figures: list[Figure] = []
        self._outcome = outcome
        self._analysis = Analysis(outcome)
        self._scales = [ParamScale(self._analysis, key) for key in self._analysis.varied_keys[:MAX_AXES]]
        # A contender has a score, and has neither failed nor diverged. A whole run is one that did not stop early.
        self._contenders = [scored for scored in outcome.ranking.order if scored.may_win]
        self._whole_runs = [scored for scored in self._contenders if not stopped_early(scored.trial)]
        self._has_early_stops = len(self._whole_runs) < len(self._contenders)
        self._has_changed_values = any(record.changes for record in outcome.records)

    @cached_property
    def _effects(self) -> SizeEffects:
        return size_effects(self._analysis)

    def add_scores(self) -> None:
        """Add all sections that compare scores. The page must be of a sweep without blocks, or of one block."""
        self.add_scaling_laws()
        self.add_best_settings_by_size()
        self.add_learning_curves()
        self.add_scores_against_axes()
        self.add_importance()
        self.add_parallel_coordinates()
        self.add_cell_comparisons()
        self.add_means_over_seeds()
        self.add_pareto_front()

    def render(self) -> str:
        """Add all sections, and return the whole page with Plotly's script inside it."""
        from plotly.offline import get_plotlyjs

        self.add_comparison_over_cells()
        blocks = [Page(block) for block in self._outcome.blocks]
        if not blocks:
            self.add_scores()
        for block in blocks[:MAX_BLOCKS]:
            block.add_scores()
            self.sections |= {tables.titled(title, block._analysis): body for title, body in block.sections.items()}
            self.figures += block.figures
        self.add_shared_steps()
        self.add_timeline()
        self.add_failures()

        links = []
        sections = []
        for title, body in self.sections.items():
            anchor = urllib.parse.quote(title.lower().replace(" ", "-"), safe="", errors="replace")
            links.append(f'<a href="#{anchor}">{escape(title)}</a>')
            sections.append(f"<section id={anchor}>{html.tag('h2', title)}{body}</section>")
        answer = html.answer(self._analysis, [page._effects for page in blocks or [self]])
        if self._outcome.checkout:
            answer += html.note(self._outcome.checkout.sentence)
        data = {"figures": [vars(figure) for figure in self.figures], "table": trial_table(self._outcome)}
        parts = {
            "name": escape(self._outcome.name),
            "summary": escape(self._subtitle()),
            "answer": answer + html.note(findings.compute_summary(self._outcome)),
            "description": html.description(self._outcome),
            "links": "".join(links),
            "sections": "".join(sections),
            "data": _script_safe_json(data),
            "plotly": get_plotlyjs(),
        }
        template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        # All parts go in at once, so that users' text in one of them is never read as a placeholder.
        return PLACEHOLDER.sub(lambda placeholder: parts[placeholder[1]], template)

    def add_comparison_over_cells(self) -> None:
        """Add the differences from the baseline and the mean ranks over the blocks, if the sweep has those."""
        differences = tables.against_baseline(self._analysis, MAX_CELL_ROWS)
        if differences:
            note = "Each cell's score less the baseline's. The intervals are by pairs, and hold together."
            self._add_section("Against the baseline", [note], table=differences)
        ranks = tables.mean_ranks(self._analysis, MAX_CELL_ROWS)
        if ranks:
            notes = ["Scores of different blocks do not compare, so only their places are summed up."]
            if len(self._outcome.blocks) > MAX_BLOCKS:
                notes.append(f"The figures below are of the first {MAX_BLOCKS} blocks.")
            self._add_section("Mean ranks", notes, table=ranks)

    def add_scaling_laws(self) -> None:
        """Add the fitted laws, if the grid spans a wide range of model sizes."""
        fit = self._effects.fit
        if fit:
            note = "Each mark is a size and a length at its own best settings, and each line is the fitted law."
            self._add_section("Scaling laws", [note], scaling.law_figures(fit), fit_text.table(fit, MAX_ROWS))

    def add_best_settings_by_size(self) -> None:
        """Add a figure and a table for each setting that the grid crosses with a size."""
        transfers = self._effects.transfers
        if not transfers:
            return
        title = "Best settings by size"
        objective = self._outcome.objectives[0]
        note = "Each line is a size. A setting transfers where the stars stand above each other."
        self._add_section(title, [note], [scaling.transfer_figure(transfer, objective) for transfer in transfers])
        for transfer in transfers:
            table = transfer_text.table(transfer, objective, MAX_ROWS)
            self.sections[title] += html.note(table.title) + html.table(table)

    def add_learning_curves(self) -> None:
        """Add the curves of each objective, if any trial has a score."""
        reported = [scored for scored in self._outcome.ranking.order if scored.report]
        if not reported:
            return
        shown = sample(reported, MAX_CURVES)
        notes = ["Each line is a trial, and its dot is where it ended.", *_sampling_notes(len(shown), len(reported))]
        figures = [curves.learning_curves(self._analysis, shown, metric) for metric in self._outcome.metrics]
        self._add_section("Learning curves", notes, figures)

    def add_scores_against_axes(self) -> None:
        """Add a scatter plot for each objective and each axis, unless all of them would be empty."""
        ranked = self._outcome.ranking.order
        shown = sample(ranked, MAX_POINTS)
        figures = [
            space.score_against_axis(self._analysis, shown, scale, metric)
            for metric in self._outcome.metrics
            for scale in self._scales
        ]
        if not any(figure.data for figure in figures):
            return
        notes = ["Each mark is a trial.", *_sampling_notes(len(shown), len(ranked))]
        if any(record.state in BAD_STATES for record in self._outcome.records):
            notes.append("Failed and diverged trials are the crosses along the top.")
        if self._has_early_stops:
            notes.append("A hollow mark stopped early, so its score is not a final one.")
        if self._has_changed_values:
            notes.append(FIRST_VALUES_NOTE)
        if len(self._analysis.varied_keys) > MAX_AXES:
            notes.append(f"Only the first {MAX_AXES} axes are drawn.")
        self._add_section("Score against each axis", notes, figures)

    def add_importance(self) -> None:
        """Add the importance of the axes for each objective, or else a note on what that would take.

        The notes say how the importances were estimated. Each value of a grid axis counts with the best score that it
        reached. A cell is one combination of the grid's values, and a whole run is one that did not stop early.
        """
        figures = []
        for objective_index, metric in enumerate(self._outcome.metrics):
            shares = importance.importance(self._analysis, objective_index)
            if shares:
                figures.append(space.importance_bars(shares, metric))
        if not figures:
            needed = importance.MIN_CONFIGURATIONS
            note = f"This needs two axes, and {needed} configurations whose scores are not all the same."
            self._add_section("Importance", [note])
            return
        notes = ["How much a good score depends on each axis. A grid axis compares its values when each is tuned."]
        if self._has_early_stops:
            notes.append(
                "A trial that stopped early counts with the final score of its cell's best whole run, plus its gap to "
                "that run where it stopped."
            )
        if self._has_changed_values:
            notes.append("Trials whose values changed in mid-run are left out.")
        if len(self._analysis.configurations) < ROUGH_IMPORTANCE_BELOW:
            notes.append("With so few trials it is rough.")
        self._add_section("Importance", notes, figures)

    def add_parallel_coordinates(self) -> None:
        """Add the parallel coordinates of the trials that ran to their end, or if none did, of all with a score.

        Failed and diverged trials are never drawn.
        """
        ranked = self._whole_runs or self._contenders
        if not ranked or not self._scales:
            return
        shown = sample(ranked, MAX_PARALLEL_LINES)
        notes = ["Each line is a trial. Scores are spaced by rank.", *_sampling_notes(len(shown), len(ranked))]
        if len(ranked) < len(self._contenders):
            notes.append("Those that stopped early are left out.")
        if self._has_changed_values:
            notes.append(FIRST_VALUES_NOTE)
        figure = parallel.parallel_coordinates(self._analysis, shown, ranked, self._scales)
        self._add_section("Parallel coordinates", notes, [figure])

    def add_cell_comparisons(self) -> None:
        """Add a comparison of the grid's cells, each of which is one combination of the grid's values.

        With seeds and no search, each cell is one configuration, and `add_means_over_seeds` adds this section instead.
        """
        analysis = self._analysis
        scored_cells = [cell for cell in analysis.cells if cell.best.mean]
        if len(analysis.cells) < 2 or not scored_cells:
            return
        if self._outcome.replicates and not analysis.has_search:
            return
        notes = ["Each cell of the grid at its own best settings." if analysis.has_search else "Each cell of the grid."]
        if len(scored_cells) > MAX_ROWS:
            notes.append(f"The best {MAX_ROWS} of {len(scored_cells):,} are drawn.")
        figure = comparisons.cells(analysis, scored_cells[:MAX_ROWS])
        self._add_section("Cell comparisons", notes, [figure], tables.cells(analysis, MAX_ROWS))

    def add_means_over_seeds(self) -> None:
        """Add the best configurations' means and intervals, if the sweep has replicates."""
        analysis = self._analysis
        shown = [configuration for configuration in self._outcome.ranking.groups if configuration.mean][:MAX_ROWS]
        if not shown:
            return
        compares_cells = not analysis.has_search and len(shown) > 1
        units = f"{self._outcome.replicates.unit}s"
        title = "Cell comparisons" if compares_cells else f"Means over {units}"
        note = f"Means over {units}, with 95% t-intervals. A gap is within noise when a paired test cannot show it."
        self._add_section(title, [note], [comparisons.means(analysis, shown)], tables.means(analysis, MAX_ROWS))

    def add_pareto_front(self) -> None:
        """Add the Pareto front, with a figure for each pair of objectives."""
        table = tables.pareto(self._analysis, MAX_ROWS)
        if not table:
            return
        index_pairs = itertools.combinations(range(len(self._outcome.objectives)), 2)
        figures = [
            comparisons.pareto(self._analysis, x_index, y_index, MAX_POINTS)
            for x_index, y_index in itertools.islice(index_pairs, MAX_OBJECTIVE_PAIRS)
        ]
        self._add_section("Pareto front", ["No configuration beats one of these on every objective."], figures, table)

    def add_shared_steps(self) -> None:
        """Add the tree of the trials that started from each other's checkpoints, if any did."""
        trials = shared_steps.trials_in_tree_order(self._outcome)
        if not trials:
            return
        notes = ["Each bar holds the steps that a trial trained itself. Those before it came from the trial above."]
        if len(trials) > MAX_TREE_ROWS:
            notes.append(f"{MAX_TREE_ROWS} of {len(trials):,} trials are drawn.")
        self._add_section("Shared steps", notes, [shared_steps.tree(self._analysis, trials[:MAX_TREE_ROWS])])

    def add_timeline(self) -> None:
        """Add the timeline of what each worker group ran, if any trial has started."""
        figure = timeline.timeline(self._outcome)
        if not figure:
            return
        notes = ["Each bar is a trial on a worker group."]
        if len(self._outcome.history.runs) > 1:
            notes.append("Dotted lines part the runs of the sweep.")
        self._add_section("Timeline", notes, [figure])

    def add_failures(self) -> None:
        """Add the table of failures, if any trial has failed or diverged."""
        table = tables.failures(self._analysis, MAX_ROWS)
        if table:
            self._add_section("Failures", ["Grouped by cause."], table=table)

    def _add_section(
        self, title: str, notes: list[str], figures: Sequence[Figure] = (), table: Table | None = None
    ) -> None:
        """Append a section with its notes as one paragraph, an empty plot for each figure, and its table."""
        body = html.note(" ".join(notes))
        if figures:
            plots = "".join(f'<div class=plot style="height:{figure.height}px"></div>' for figure in figures)
            body += f"<div class=plots>{plots}</div>"
        if table:
            body += html.table(table)
        self.sections[title] = body
        self.figures += figures

    def _subtitle(self) -> str:
        """Return the line under the sweep's name, such as `20 trials to minimize loss: 20 completed`."""
        outcome = self._outcome
        goals = []
        for objective in outcome.objectives:
            direction = "minimize" if objective.minimize else "maximize"
            goals.append(f"{direction} {objective.metric}")
        return f"{format_count(len(outcome.records), 'trial')} to {' and '.join(goals)}: {findings.tally(outcome)}"


def _sampling_notes(shown: int, total: int) -> list[str]:
    """Return a note that only some of the trials are drawn, or no note if all are."""
    if shown == total:
        return []
    return [f"Of {total:,} trials, {shown:,} are drawn: the best, and an even sample of the rest."]


def _script_safe_json(data: object) -> str:
    """Return JSON without any `<`, so that nothing in it can end its script element."""
    return json.dumps(json_safe(data), separators=(",", ":")).replace("<", "\\u003c")
