"""What `orchestrator.run` and `orchestrator.results` return."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.outcomes.sweep_outcome import SweepOutcome

if TYPE_CHECKING:
    import pandas


class Results(SweepOutcome):  # SHIM: hold a SweepOutcome in place of being one
    @classmethod
    def of(cls, outcome: SweepOutcome) -> "Results":
        return cls(**{field.name: getattr(outcome, field.name) for field in fields(outcome)})

    # The modules behind these are imported on use, since every run builds a Results.

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each trial, best first, with a column for each axis and each metric."""
        from orchestrator.reporting import tabular

        return tabular.frame(self)

    def curves(self) -> "pandas.DataFrame":
        """Every report of every trial, in the columns id, step, metric and value."""
        from orchestrator.reporting import tabular

        return tabular.curves(self)

    def logs(self, trial: str | None = None, metrics: Collection[str] | None = None) -> "pandas.DataFrame":
        """What the trials have logged, in the columns id, step, metric, value and time. It is read only now.

        `trial` is the start of an id. Of a step that was repeated after a resume, the later attempt's values count.
        """
        from orchestrator.outcomes import logged_metrics

        names = [self.find(trial).id] if trial else [item.trial.id for item in self.ranking.order]
        return logged_metrics.frame(self.store, names, [metrics] if isinstance(metrics, str) else metrics)

    def report(self, to: str | Path) -> Path:
        """Write the page of plots, as `sweep report` does. It is not attached to MLflow."""
        from orchestrator.reporting.report import page

        return page.write(self, Path(to))

    def export(self, to: str | Path, trial: str | None = None, *, weights: bool = True) -> Path:
        """Write a trial's weights, spec and provenance into a new folder, as `sweep export` does."""
        import warnings

        from orchestrator.reporting.export import Export

        export = Export(self, Path(to), trial)
        export.write(export.stored_weights() if weights else None)
        for note in export.notes:
            warnings.warn(note, stacklevel=2)
        return export.folder

    def _repr_html_(self) -> str:
        from orchestrator.reporting import html

        return html.notebook(self)

    def __getitem__(self, name: str) -> Any:
        return self.to_json()[name]

    def __repr__(self) -> str:
        return f"<Results of {self.name}: {len(self.records)} trials, best {self.best}>"
