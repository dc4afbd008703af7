"""Defines what `orchestrator.run` and `orchestrator.results` return."""

import warnings as python_warnings
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from orchestrator.core.json_document import JsonDocument
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.warnings import ranking_warnings
from orchestrator.reporting import documents
from orchestrator.reporting.answer_documents import AnswerRow, CellRow, MethodRow

if TYPE_CHECKING:
    import pandas


class Results(JsonDocument):
    """The results of a sweep. The fields that `--json` prints can be read by attribute or by key.

    Attributes:
        outcome: The stored sweep as the commands work with it. It is internal, and may change in any release.
    """

    def __init__(self, outcome: SweepOutcome) -> None:
        self.outcome = outcome

    @property
    def name(self) -> str:
        """The name of the sweep."""
        return self.outcome.name

    @property
    def best(self) -> str | None:
        """The id of the winner, or None if there is none."""
        return self.outcome.best

    @property
    def answer(self) -> AnswerRow:
        """The winner with the score that selected it, its ties, and an honest estimate of its quality."""
        return cast(AnswerRow, self._document["answer"])

    @property
    def cells(self) -> list[CellRow]:
        """One dict for each cell of the grid, with its best trial and its difference from the baseline."""
        return cast(list[CellRow], self._document["cells"])

    @property
    def blocks(self) -> list[AnswerRow]:
        """The answer of each block. It is empty without `blocks`."""
        return cast(list[AnswerRow], self._document.get("blocks", []))

    @property
    def methods(self) -> list[MethodRow]:
        """The mean rank and the wins of each method over the blocks, the best first. It is empty without `blocks`."""
        return cast(list[MethodRow], self._document.get("methods", []))

    @property
    def git(self) -> documents.GitFacts | None:
        """The commit from which the best trial ran, and whether the tree was dirty. It is None if git showed none."""
        return cast(documents.GitFacts | None, self._document.get("git"))

    @cached_property
    def warnings(self) -> list[str]:
        """What should be known before the winner is trusted."""
        return ranking_warnings(self.outcome)

    @cached_property
    def compute(self) -> documents.ComputeTotals:
        """The steps, the device hours and the cost of the trials."""
        return documents.compute_totals(self.outcome)

    @cached_property
    def disk(self) -> documents.DiskTotals:
        """The size of the sweep's checkpoints, and of those among them that are kept for other trials to start from."""
        return documents.disk_totals(self.outcome)

    @cached_property
    def trials(self) -> list[documents.TrialRow]:
        """One dict for each trial, the best first."""
        return documents.trial_rows(self.outcome)

    @cached_property
    def proxies(self) -> list[documents.ProxyRow]:
        """One dict for each trial on a cheaper version, with its rung. It is empty without `proxy`."""
        return documents.proxy_rows(self.outcome)

    @cached_property
    def groups(self) -> list[documents.GroupRow]:
        """One dict for each configuration with its mean over the seeds, the best first. It is empty without seeds."""
        return documents.group_rows(self.outcome)

    @property
    def pareto(self) -> list[str]:
        """The ids of the trials on the Pareto front. It is empty with one objective."""
        return self.outcome.pareto

    @cached_property
    def _document(self) -> dict[str, object]:
        return documents.results_document(self.outcome)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints. It has `groups` and `pareto` only where those apply."""
        return dict(self._document)

    def __repr__(self) -> str:
        return f"<Results of {self.name}: {len(self.outcome.records)} trials, best {self.best}>"

    # The methods below import their modules on use, since every run builds a Results.

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return one row for each trial, the best first, with a column for each axis and each metric."""
        from orchestrator.reporting import tabular

        return tabular.frame(self.outcome)

    def curves(self) -> "pandas.DataFrame":
        """Return every report of every trial, in the columns id, step, metric and value."""
        from orchestrator.reporting import tabular

        return tabular.curves(self.outcome)

    def logs(self, trial: str | None = None, metrics: Collection[str] | None = None) -> "pandas.DataFrame":
        """Read what the trials have logged from the store, into the columns id, step, metric, value and time.

        Where a step was repeated after a resume, the later attempt's values count.

        Args:
            trial: The start of one trial's id. By default all trials are read.
            metrics: The names of the metrics to read. By default all are read.
        """
        from orchestrator.outcomes import logged_metrics

        if trial:
            trial_ids = [self.outcome.find(trial).id]
        else:
            trial_ids = [scored.trial.id for scored in self.outcome.ranking.order]
        if isinstance(metrics, str):
            metrics = [metrics]
        return logged_metrics.frame(self.outcome.store, trial_ids, metrics)

    def report(self, to: str | Path) -> Path:
        """Write the page of plots, as `sweep report` does, and return its path. It is not attached to MLflow."""
        from orchestrator.reporting.report import page

        return page.write(self.outcome, Path(to))

    def export(
        self,
        to: str | Path | None = None,
        trial: str | None = None,
        *,
        weights: bool = True,
        register: str | None = None,
        refit: bool = False,
        address: str | None = None,
    ) -> Path | str:
        """Export a trial's weights, spec and provenance, as `sweep export` does. Its notes become Python warnings.

        Args:
            to: A new or empty folder.
            trial: The start of a trial's id. By default the winner is exported.
            weights: If false, only the spec and the provenance are written.
            register: A name in MLflow's model registry, under which the weights become a version.
            refit: Train the trial's settings again on training and validation rows together, and export those weights.
            address: The Ray cluster for a refit, as for `run`.

        Returns:
            The folder, or with `register` the version's URI, `models:/NAME/VERSION`.
        """
        from orchestrator.api.exporting import ExportOptions, export_trial
        from orchestrator.commands import lookup

        outcome = self.outcome
        options = ExportOptions(
            to=to, trial=trial, register=register, refit=refit, no_weights=not weights, address=address
        )
        export, version, _ = export_trial(
            outcome, options, tracking=lambda: lookup.tracking_of(outcome, outcome.store.address), say=lambda _: None
        )
        for note in export.notes:
            python_warnings.warn(note, stacklevel=2)
        if version:
            return version.uri
        assert export.folder
        return export.folder

    def _repr_html_(self) -> str:
        """Return the answer and the tables of `sweep results` as HTML, which a notebook shows."""
        from orchestrator.reporting import html

        return html.notebook(self.outcome)
