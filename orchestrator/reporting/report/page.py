"""Puts the answer, the figures and the table into the page."""

import importlib.resources
import itertools
import json
import re
from html import escape
from pathlib import Path
from typing import Any

from orchestrator.analysis import importance, transfer
from orchestrator.analysis.sweep_analysis import Analysis, stopped_early
from orchestrator.core.error_text import error_summary
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import Table, format_count
from orchestrator.core.values import format_value, is_number, json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import findings, fit_text, html, tabular
from orchestrator.reporting.html import tag
from orchestrator.reporting.report import comparing, progress, scaling, space, tree
from orchestrator.reporting.report.drawing import Figure, Scale, sample, sampled

# Past these, more marks make a figure slower and no clearer. The table always has every trial.
CURVES, POINTS, LINES, ROWS, AXES, PAIRS = 200, 1500, 300, 25, 24, 6
UNLISTED = ("attempts", "device", "precision", "checkpoint", "mlflow_run_id")
FIRST_VALUES = " A trial whose values changed in mid-run is drawn at its first ones."
ESTIMATED = (
    " A trial that stopped early counts with the final score of its cell's best whole run, plus its gap to that run"
    " where it stopped."
)


class Page:
    def __init__(self, results: SweepOutcome) -> None:
        self.results, self.analysis = results, Analysis(results)
        self.metrics = [objective.metric for objective in results.objectives]
        self.scored = [item for item in results.ranking.order if item.report and item.tier == 0]
        self.whole = [item for item in self.scored if not stopped_early(item.trial)]
        self.changed = any(record.changes for record in results.records)
        self.scales = [Scale(self.analysis, key) for key in self.analysis.keys[:AXES]]
        self.figures: list[Figure] = []
        self.sections: dict[str, str] = {}

    def add(self, title: str, note: str, figures: list[Figure], table: Table | None = None) -> None:
        plots = "".join(f'<div class=plot style="height:{figure.height}px"></div>' for figure in figures)
        self.figures += figures
        self.sections[title] = (
            (tag("p", note, "note") if note else "")
            + (f"<div class=plots>{plots}</div>" if plots else "")
            + (html.table(table) if table else "")
        )

    def curves(self) -> None:
        reported = [item for item in self.results.ranking.order if item.report]
        if shown := sample(reported, CURVES):
            note = "Each line is a trial, and its dot is where it ended." + sampled(len(shown), len(reported))
            self.add("Learning curves", note, [progress.curves(self.analysis, shown, x) for x in self.metrics])

    def axes(self) -> None:
        order = self.results.ranking.order
        shown = sample(order, POINTS)
        figures = [space.against(self.analysis, shown, scale, x) for x in self.metrics for scale in self.scales]
        note = "Each mark is a trial." + sampled(len(shown), len(order))
        note += " Failed and diverged trials are the crosses along the top." * bool(self.analysis.failures)
        note += " A hollow mark stopped early, so its score is not a final one." * (len(self.whole) < len(self.scored))
        note += FIRST_VALUES * self.changed
        note += f" Only the first {AXES} axes are drawn." * (len(self.analysis.keys) > AXES)
        if any(figure.data for figure in figures):
            self.add("Score against each axis", note, figures)

    def importance(self) -> None:
        shares = {metric: importance.importance(self.analysis, at) for at, metric in enumerate(self.metrics)}
        figures = [space.importance(found, metric) for metric, found in shares.items() if found]
        note = "How much a good score depends on each axis. A grid's values are each taken at their own best settings."
        note += ESTIMATED * (len(self.whole) < len(self.scored))
        note += " Trials whose values changed in mid-run are left out." * self.changed
        note += " With so few trials it is rough." * (len(self.analysis.configurations) < 4 * importance.FEWEST)
        lacking = f"This needs two axes, and {importance.FEWEST} configurations whose scores are not all the same."
        self.add("Importance", note if figures else lacking, figures)

    def parallel(self) -> None:
        ranked = self.whole or self.scored
        if self.scales and (shown := sample(ranked, LINES)):
            note = "Each line is a trial. Scores are spaced by rank." + sampled(len(shown), len(ranked))
            note += " Those that stopped early are left out." * (len(ranked) < len(self.scored))
            figure = space.parallel(self.analysis, shown, ranked, self.scales)
            self.add("Parallel coordinates", note + FIRST_VALUES * self.changed, [figure])

    def comparisons(self) -> None:
        analysis = self.analysis
        cells = [cell for cell in analysis.cells if cell.best.mean]
        if len(analysis.cells) > 1 and cells and (analysis.searched or not self.results.seeds):
            note = "Each cell of the grid at its own best settings." if analysis.searched else "Each cell of the grid."
            note += f" The best {ROWS} of {len(cells):,} are drawn." * (len(cells) > ROWS)
            self.add(
                "Cell comparisons", note, [comparing.cells(analysis, cells[:ROWS])], findings.cells(analysis, ROWS)
            )
        if groups := [group for group in self.results.ranking.groups if group.mean][:ROWS]:
            title = "Means over seeds" if analysis.searched or len(groups) < 2 else "Cell comparisons"
            note = "Means over seeds, with 95% t-intervals. A gap is within noise when Welch's test cannot show it."
            self.add(title, note, [comparing.means(analysis, groups)], findings.means(analysis, ROWS))

    def pareto(self) -> None:
        if table := findings.pareto(self.analysis, ROWS):
            pairs = itertools.islice(itertools.combinations(range(len(self.metrics)), 2), PAIRS)
            figures = [comparing.pareto(self.analysis, first, second, POINTS) for first, second in pairs]
            self.add("Pareto front", "No configuration beats one of these on every objective.", figures, table)

    def scaling(self) -> None:
        if fit := self.analysis.fit:
            note = "Each mark is a size and a length at its own best settings, and each line is the fitted law."
            self.add("Scaling laws", note, scaling.laws(fit), fit_text.table(fit, ROWS))
        if figures := [scaling.crossing(self.analysis, x) for x in self.analysis.crossings]:
            note = "Each line is a size. A setting transfers where the stars stand above each other."
            self.add("Best settings by size", note, figures)
            for table in transfer.tables(self.analysis, ROWS):
                self.sections["Best settings by size"] += tag("p", table.title, "note") + html.table(table)

    def shared(self) -> None:
        if trials := tree.branches(self.analysis):
            note = "Each bar holds the steps that a trial trained itself. Those before it came from the trial above."
            note += f" {tree.ROWS} of {len(trials):,} trials are drawn." * (len(trials) > tree.ROWS)
            self.add("Shared steps", note, [tree.tree(self.analysis, trials[: tree.ROWS])])

    def timeline(self) -> None:
        if figure := progress.timeline(self.analysis):
            note = "Each bar is a trial on a worker group."
            note += " Dotted lines part the runs of the sweep." * (len(self.analysis.run_spans) > 1)
            self.add("Timeline", note, [figure])

    def failures(self) -> None:
        if table := findings.failures(self.analysis, ROWS):
            self.add("Failures", "Grouped by cause.", [], table)

    def table(self) -> dict[str, Any]:
        header, rows = tabular.rows(self.results)
        hidden = {*UNLISTED, *self.metrics} if len(self.metrics) == 1 else {*UNLISTED}
        hidden = {*hidden, *["stale"] * (not self.results.stale)}
        kept = [at for at, name in enumerate(header) if name not in hidden and any(x[at] is not None for x in rows)]
        # The objectives stand beside the state, where they are seen without scrolling.
        kept.sort(key=lambda at: header[at] not in ("rank", "id", "state", "score", *self.metrics))
        names = [self.metrics[0] if header[at] == "score" and len(self.metrics) == 1 else header[at] for at in kept]
        return {"header": names, "rows": [[_cell(header[at], row[at]) for at in kept] for row in rows]}

    def render(self) -> str:
        from plotly.offline import get_plotlyjs

        self.scaling()
        for build in (self.curves, self.axes, self.importance, self.parallel, self.comparisons, self.pareto):
            build()
        self.shared()
        self.timeline()
        self.failures()
        anchors = {title: title.lower().replace(" ", "-") for title in self.sections}
        results = self.results
        goals = " and ".join(f"{'minimize' if x.minimize else 'maximize'} {x.metric}" for x in results.objectives)
        best = f"Best trial: {results.best}. " * bool(results.best and len(results.pareto) < 2)
        parts = {
            "name": escape(results.name),
            "summary": escape(f"{format_count(len(results.records), 'trial')} to {goals}: {findings.tally(results)}"),
            "answer": html.answer(self.analysis) + tag("p", best + findings.compute(self.analysis), "note"),
            "links": "".join(f'<a href="#{anchor}">{title}</a>' for title, anchor in anchors.items()),
            "sections": "".join(
                f"<section id={anchors[title]}><h2>{title}</h2>{body}</section>"
                for title, body in self.sections.items()
            ),
            "data": _embedded({"figures": [vars(figure) for figure in self.figures], "table": self.table()}),
            "plotly": get_plotlyjs(),
        }
        template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], template)  # one pass: no part is read again


def _cell(column: str, value: Any) -> Any:
    if value is None or is_number(value):
        return value
    return format_value(error_summary(value) if column == "error" and isinstance(value, str) else value, 300)


def _embedded(data: Any) -> str:
    """JSON with no `<`, so that nothing in it can end its script element."""
    return json.dumps(json_safe(data), separators=(",", ":")).replace("<", "\\u003c")


def write(results: SweepOutcome, to: Path) -> Path:
    path = to.expanduser().absolute()
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise SpecError(f"{to} exists and is not an HTML file. Name one such as report.html.")
    text = Page(results).render()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise SpecError(f"{to} cannot be written: {error.strerror or error}.") from None
    return path
