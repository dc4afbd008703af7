"""Exports the weights that a trial's settings give when they are trained on training and validation rows together."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.evaluation import TEST
from orchestrator.core.records import Report
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest, flatten, is_within, nest
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.weights import Weights
from orchestrator.reporting.export import Export
from orchestrator.reporting.provenance import as_refit
from orchestrator.store.sweeps import SweepStore

FOLD_KEYS = ("fold", "folds")
TRAINING_OBJECTIVE = {"minimize": "train/loss", "at": "last"}
PERCENT_DECIMALS = 6
OTHER_SCORES = "The sweep's scores are not of these weights, which have trained on the rows that gave them."


class Refit(Export):
    """The export of a trial whose settings are trained again with nothing held out.

    The constructor also raises SpecError if the trial cannot be refitted. The weights come from running
    `retraining_spec` and calling `retrained_weights`.
    """

    def __init__(self, outcome: SweepOutcome, folder: Path | None, trial: str | None = None) -> None:
        super().__init__(outcome, folder, trial)
        if len(self._stages) > 1:
            raise self._refusal("PBT changed its values at steps that mean something else on more rows.")
        self.spec.pop("scheduler", None)
        self._share_of_run = 1.0  # at which the exported weights are taken
        changes = self._recipe.refit_changes(flatten(self.spec))
        self.spec = self._spec_without_fold() if changes is None else self._spec_on_all_rows(changes)
        self.spec["name"] += "-refit"

    @property
    def scratch_name(self) -> str:
        return f"{self.record.id}-refit"

    def identity(self, stored: Weights | None) -> str:
        stopping_point = flatten(self.spec).get(self._recipe.keys.hard_stop or "")
        return digest([super().identity(stored), "refit", stopping_point])

    def _refusal(self, reason: str) -> SpecError:
        return SpecError(f"Trial {self.record.id} cannot be refitted. {reason}")

    def _spec_on_all_rows(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return the spec for a recipe that knows how to train on all rows. The test rows stay held out."""
        keys = self._recipe.keys
        if self._standalone.lacks_test_data:
            raise self._refusal(f"No trial has been scored on {keys.test_data} yet. Run the sweep first.")
        changes = {key: value for key, value in changes.items() if key != keys.test_data}
        changes |= dict.fromkeys((*FOLD_KEYS, "evaluate", "objective"))
        if keys.hard_stop and self._recipe.knows_run_length:
            changes[keys.hard_stop] = self._stopping_point()
        kept = {key: value for key, value in flatten(self.spec).items() if not is_within(key, changes)}
        added = {key: value for key, value in changes.items() if value is not None}
        return nest(kept | added) | {"objective": dict(TRAINING_OBJECTIVE)}

    def _stopping_point(self) -> str | None:
        """Return the share of its schedule at which the trial scored, or None if that is its end.

        A refit has no rows on which to find its own best step. With seeds or folds, this is their median share.
        """
        share = statistics.median(report.progress for _, report in self._scoring_reports())
        if share >= 1:
            return None
        scale = 10**PERCENT_DECIMALS
        percent = math.floor(100 * share * scale) / scale  # downwards, since a duration is rounded up to a whole step
        return f"{percent:.{PERCENT_DECIMALS}f}".rstrip("0").rstrip(".") + "%"

    def _scoring_reports(self) -> list[tuple[TrialRecord, Report]]:
        """Return each seed or fold of the trial's configuration, with the report that gave its score."""
        groups = self.outcome.ranking.groups
        own_group = next((group for group in groups if self.record in (item.trial for item in group.members)), None)
        reports = [(item.trial, item.report) for item in own_group.counted if item.report] if own_group else []
        return reports or [(self.record, self.report)]

    def _spec_without_fold(self) -> dict[str, Any]:
        """Return the spec that calls the user's function once more, with None as `trial.fold`."""
        if not self._recipe.takes_params or self._recipe.launches_process:
            raise self._refusal(
                f"The recipe {self._recipe.name} cannot be told to train on all rows. "
                "Export it without --refit, and edit its spec.yaml."
            )
        if "folds" not in self.spec:
            raise self._refusal(
                "A function splits its own data, and is asked to hold nothing out only in a sweep with `folds`."
            )
        if not self.saves:
            raise self._refusal("Its function saves no weights. Give `save` to trial.report.")
        if self._standalone.passes_fold_in_key:
            raise self._refusal("Its spec hands the fold to the function in a param. Use `trial.fold` in its place.")
        spec = {key: value for key, value in self.spec.items() if key not in FOLD_KEYS}
        # A function's length is known only once it has ended, so it runs whole, and the weights are chosen then.
        shares = (report.step / (trial.reports[-1].step or 1) for trial, report in self._scoring_reports())
        self._share_of_run = statistics.median(shares)
        spec["checkpoints"] = {"save": "last" if self._share_of_run >= 1 else "all"}
        self.notes.append("The function ran once with None as trial.fold, which asks it to train on all rows.")
        return spec

    def retraining_spec(self, store: SweepStore, scratch: Path) -> dict[str, Any]:
        checkpoints = self.spec.get("checkpoints", {"save": "best"})
        return super().retraining_spec(store, scratch) | {"checkpoints": checkpoints}

    def retrained_weights(self, retraining: SweepOutcome) -> Weights:
        """Return the refit's weights from the point at which the winner scored. Raises SweepError if it has none."""
        record = retraining.ranking.order[0].trial
        saved = [report for report in record.reports if report.weights in record.checkpoints]
        wanted_step = self._share_of_run * record.reports[-1].step if saved else 0
        nearest = min(saved, key=lambda report: abs(report.step - wanted_step), default=None)
        weights = Weights.of(retraining, record, nearest) if nearest else None
        if weights is None or record.state != "completed":
            raise SweepError(f"The refit ended as {record.state}, without weights. {record.error or ''}".strip())
        test = record.evaluations_of(weights.report).get(TEST)
        if test and test["error"]:
            self.notes.append(f"The refit could not be scored on the test rows: {test['error']}")
        return weights

    def describe(self, weights: Weights | None) -> list[str]:
        assert weights
        origin = f"A refit of trial {self.record.id} of {self.outcome.name} on all rows, to step {weights.report.step}."
        return [origin, *self.test_score(weights)]

    def _spec_caveats(self) -> Iterator[str]:
        yield from self._staleness_caveats()
        yield OTHER_SCORES

    def _provenance(self, weights: Weights | None) -> dict[str, Any]:
        assert weights
        return as_refit(super()._provenance(weights), weights, note=OTHER_SCORES)
