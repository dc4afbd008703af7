"""One trial as a folder: its weights, the spec that reproduces them, and where they came from."""

import contextlib
import json
import math
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.formatting import printable
from orchestrator.core.records import Report
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import format_value, json_safe
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting.trial_spec import StandaloneSpec
from orchestrator.spec import loading
from orchestrator.spec.writing import to_yaml
from orchestrator.store.migrations import format1_checkpoints
from orchestrator.store.sweeps import OUTPUT_SNAPSHOT, SweepStore

SPEC, PROVENANCE, CHANGES = "spec.yaml", "provenance.json", "changes.json"


@dataclass
class Weights:
    store: SweepStore
    record: TrialRecord  # the trial that wrote them, which is another one after retraining
    report: Report
    runs: list[dict[str, Any]]

    @classmethod
    def of(cls, results: SweepOutcome, record: TrialRecord, report: Report) -> "Weights | None":
        saved = record.checkpoints.get(report.weights or "")
        found = cls(results.store, record, report, _runs(results, record))
        return found if saved and results.store.files.list(found.folder) and not results.store.lacks(saved) else None

    @property
    def folder(self) -> str:
        return self.store.checkpoint(self.record.id, self.report.weights or "")


class Export:
    """Everything that can be refused is refused on construction, before any training or copying."""

    def __init__(self, results: SweepOutcome, folder: Path, trial: str | None = None) -> None:
        self.results, self.folder = results, Path(os.path.abspath(folder.expanduser()))
        self.notes: list[str] = []
        if trial is None and results.best is None:
            if any(item.losses for item in results.ranking.order):
                raise SweepError(
                    f"{results.name} has no winner, since its trials failed or diverged. Name one with --trial."
                )
            raise SweepError(f"No trial of {results.name} has a score, so there is nothing to export.")
        self.record = results.find((results.best or "") if trial is None else trial)
        self.standing = score_trial(self.record, results.objectives)
        if self.standing.report is None:
            raise SpecError(f"Trial {self.record.id} is {self.record.state} and has no score. Choose another.")
        self.report = self.standing.report
        self._check_folder()
        stages = results.stages(self.record, self.report.step)
        self.stages = [{key: x for key, x in stage.items() if key != "config"} for stage in stages]
        self.standalone = StandaloneSpec(results, results.find(stages[0]["trial"]))
        # After its score, a PBT member may have gone on from another's weights.
        replaced = any(change["step"] >= self.report.step for change in self.record.changes)
        self.stopped_early = replaced or self.record.state != "completed"
        self.last_step = self.report.step if replaced else self.record.reports[-1].step
        self.spec = self.standalone.tree(self.last_step if self.stopped_early else None)
        self.spec |= {"scheduler": replay} if (replay := self.standalone.replay(stages)) else {}
        self.caveats = self._caveats()

    def _check_folder(self) -> None:
        if os.path.lexists(self.folder) and not (self.folder.is_dir() and not any(self.folder.iterdir())):
            raise SpecError(f"{self.folder} exists, and an export overwrites nothing. Name a new or an empty folder.")

    def _caveats(self) -> list[str]:
        """What to know before the spec is run, or the weights are used."""
        found, record = [], self.record
        if reasons := self.results.why_stale(record):
            why = "; ".join(reasons).replace("they ", "it ").replace("it were", "it was")
            found.append(f"Trial {record.id} is stale: {why}. Today's code may give another score.")
        if len(self.stages) > 1:
            found.append(f"Its values changed in mid-run. {SPEC} replays that, and {CHANGES} lists each stage.")
            window = max(objective.smooth for objective in self.results.objectives)
            if window > sum(self.stages[-1]["from_step"] < x.step <= self.report.step for x in record.reports):
                found.append("Its smoothed score takes in reports from before the last change, so a replay's differs.")
        if self.stopped_early and not self.standalone.recipe.keys.hard_stop:
            how = "given other weights" if record.state == "completed" else record.state
            found.append(
                f"The trial was {how} {'after' if record.state == 'completed' else 'at'} step {self.last_step}. On its "
                f"own it passes this score at step {self.report.step} and runs on, so it may end with another."
            )
        return found

    def stored_weights(self, required: bool = True) -> Weights | None:
        """None for code that never offered to save. Weights that are gone are an error if they are `required`."""
        record, results = self.record, self.results
        if weights := Weights.of(results, record, self.report):
            return weights
        if self._has_only_outputs():
            self.notes.append(
                f"No checkpoint goes with step {self.report.step}, which gave the score. What the trial wrote is in "
                "`outputs`, and it is unknown which step any weights there are of."
            )
        elif not self.saves:
            self.notes.append(f"Trial {record.id} saved no checkpoint, so the export has no weights from one.")
        elif required:
            last = next((report for report in reversed(record.reports) if report.weights in record.checkpoints), None)
            if last and self.standalone.sweep.get("checkpoints", {}).get("save") == "last":
                if weights := Weights.of(results, record, last):
                    self.notes.append(
                        f"checkpoints.save is last, so these weights are of step {last.step} and the score is of "
                        f"step {self.report.step}. --retrain makes those."
                    )
                    return weights
            raise SpecError(
                f"The weights of trial {record.id} are gone{self._lack()}. Add --retrain to make them again, "
                "or --no-weights for the spec alone."
            )
        return None

    def _lack(self) -> str:
        saved = self.record.checkpoints.get(self.report.weights or "")
        return f": {lack}" if saved and (lack := self.results.store.lacks(saved)) else ""

    def _has_only_outputs(self) -> bool:
        """It had offered no checkpoint by then, or none that is kept, and whatever model it made is in its folder."""
        folder = self.results.store.trial_folder(self.record.id, "outputs")
        unasked = self.standalone.recipe.saves_unasked or not self.record.saves
        return (
            (not self.standalone.recipe.saves_on_request)
            and unasked
            and not self.report.saves
            and bool(self.results.store.files.list(folder))
        )

    @property
    def saves(self) -> bool:
        return (
            self.standalone.recipe.saves_on_request or self.record.saves or any(x.weights for x in self.record.reports)
        )

    def obstacles(self) -> list[str]:
        """Why the spec would not compute the same thing here and now."""
        try:
            inputs = loading.load(self.spec).cells[0].first.inputs
        except SpecError as error:
            return [problem.message for problem in error.problems]
        return [
            f"The content of {key} has changed since the trial ran."
            for key, found in inputs.items()
            if self.record.inputs.get(key, found.identity) != found.identity
            and (found.content or found.identity == "absent")  # the others name how a path is spelled
        ]

    def retraining_spec(self, store: SweepStore) -> dict[str, Any]:
        if obstacles := self.obstacles():
            raise SpecError(" ".join([f"Trial {self.record.id} cannot be retrained.", *obstacles]))
        runs_on = (
            self.stopped_early and not self.standalone.recipe.keys.hard_stop
        )  # a later report may then be its best
        steering = {"name": store.name, "store": store.location.replace("${", "\\${"), "tracking": False}
        return self.spec | steering | {"checkpoints": {"save": "all" if runs_on else "best"}}

    def retrained_weights(self, again: SweepOutcome) -> Weights:
        """Those of the step that gave the score, or else the best that the new run has."""
        record, best = again.ranking.order[0].trial, again.ranking.order[0].report
        same = [report for report in record.reports if report.step == self.report.step]
        found = (Weights.of(again, record, report) for report in [*same, *filter(None, [best])])
        if not (weights := next(filter(None, found), None)):
            raise SweepError(f"Retraining ended as {record.state}, without weights. {record.error or ''}".strip())
        for metric in (objective.metric for objective in self.results.objectives):
            before, after = self.report.metrics[metric], weights.report.metrics.get(metric, math.nan)
            if not math.isclose(before, after, rel_tol=1e-6):
                self.notes.append(
                    f"Retraining gave {metric} = {format_value(after)}, where the sweep had {format_value(before)}."
                )
        return weights

    def _step_of(self, weights: Weights) -> int | None:
        return weights.record.weights_step(weights.report, self.standalone.recipe.saves_unasked)

    def provenance(self, weights: Weights | None) -> dict[str, Any]:
        record, results = self.record, self.results
        runs = _runs(results, record)
        document = {
            "sweep": results.name,
            "trial": record.id,
            "state": record.state,
            "stale": bool(results.why_stale(record)),
            "params": record.params,
            **({"changes": self.stages} if len(self.stages) > 1 else {}),
            "seed": record.seed,
            "objective": [
                {key: x for key, x in objective.stored().items() if x is not None} for objective in results.objectives
            ],
            "score": results.score(self.standing.losses),
            **_facts(record, self.report, runs),
            "workers": record.config.get("resources", {}).get("workers"),
            "inputs": record.inputs,
            "modules": record.modules,
            "hub": {pin["key"]: {"name": pin["name"], "commit": pin["commit"]} for pin in self.standalone.pins()},
            "config": record.config,
            "weights": None,
        }
        if weights:
            retrained = weights.record is not record
            document["weights"] = {"retrained": retrained, **_facts(weights.record, weights.report, weights.runs)}
            if (step := self._step_of(weights)) != weights.report.step:
                own = next((x.metrics for x in weights.record.reports if x.step == step), None)
                document["weights"] |= {"step": step, "metrics": own}
        return dict(json_safe(document | {"runs": runs}))

    def write(self, weights: Weights | None) -> None:
        self._check_folder()
        if weights and (step := self._step_of(weights)) != weights.report.step:
            which = (
                "It is unknown which step these weights are of" if step is None else f"These weights are of step {step}"
            )
            why = "it saved too far from its reports, too fast to follow, or outside its own folder"
            why = why if step is None else "it saved none there, or saved again before they were copied"
            self.caveats.append(f"{which}. The score is of step {weights.report.step}, but {why}.")
        self.notes += self.caveats + [f"{SPEC} will not reproduce it here. {text}" for text in self.obstacles()]
        metrics = ", ".join(f"{name} = {score!r}" for name, score in self.results.scores(self.standing).items())
        comments = [f"Trial {self.record.id} of {self.results.name}: {metrics} at step {self.report.step}."]
        header = "".join(f"# {' '.join(printable(line).splitlines())}\n" for line in comments + self.caveats)
        files = {SPEC: header + to_yaml(self.spec), PROVENANCE: _json(self.provenance(weights))}
        files |= {CHANGES: _json(self.stages)} if len(self.stages) > 1 else {}
        made = not self.folder.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=self.folder) as draft:
                self._fill(Path(draft), weights, files)
                for path in list(Path(draft).iterdir()):
                    path.rename(self.folder / path.name)
        except OSError as error:
            raise SweepError(f"{self.folder} cannot be written: {error.strerror or error}.") from None
        finally:
            with contextlib.suppress(OSError):
                if made:
                    self.folder.rmdir()  # succeeds only if nothing arrived

    def _fill(self, draft: Path, weights: Weights | None, files: dict[str, str]) -> None:
        if weights:
            # At the top, where `from_pretrained(folder)` looks, unless the user's code chose one of our names.
            names = weights.store.files.list(weights.folder)
            inner = "weights" if any(name.partition("/")[0] in files for name in names) else ""
            weights.store.files.download(weights.folder, draft / inner)
            if names.keys() - {x.relative_to(draft / inner).as_posix() for x in (draft / inner).rglob("*")}:
                raise SweepError("The running sweep deleted these weights while they were copied. Export again.")
            (draft / inner / format1_checkpoints.UNREPORTED_FILE).unlink(missing_ok=True)
            shutil.rmtree(draft / inner / OUTPUT_SNAPSHOT, ignore_errors=True)
        if self._has_only_outputs() and not (draft / "outputs").exists() and not (weights and self.record.saves):
            store = self.results.store
            store.files.download(store.trial_folder(self.record.id, "outputs"), draft / "outputs")
            if weights:
                self.notes.append("`outputs` has all else that the trial wrote. Weights there may be of other steps.")
        for name, text in files.items():
            (draft / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _json(document: Any) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def _facts(record: TrialRecord, report: Report, runs: list[dict[str, Any]]) -> dict[str, Any]:
    latest = runs[-1] if runs else {}
    facts = {"step": report.step, "metrics": report.metrics, "device": record.device, "precision": record.precision}
    return facts | {"git_commit": latest.get("git_commit"), "versions": latest.get("versions")}


def _runs(results: SweepOutcome, record: TrialRecord) -> list[dict[str, Any]]:
    """The runs of the sweep during which this trial trained."""
    runs, found = results.history.runs, []
    for run, end in zip(runs, [*(run.time for run in runs[1:]), math.inf], strict=True):
        if any(run.time <= span.start < end for span in record.spans):
            started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(run.time))
            found.append({"started": started, "git_commit": run.git, "versions": run.versions})
    return found
