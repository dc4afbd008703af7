"""Writes one trial into a folder: its weights, the spec and the code that reproduce them, and where they came from."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SpecError, SweepError
from orchestrator.core.evaluation import TEST
from orchestrator.core.formatting import printable
from orchestrator.core.scoring.ranking import Ranking
from orchestrator.core.scoring.standing import Tier, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usercode import EXPORTED_CODE, PROVENANCE
from orchestrator.core.values import digest, format_value
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.outcomes.weights import Weights, scoring_weights
from orchestrator.reporting.exported_code import ExportedCode
from orchestrator.reporting.exported_config import ExportedConfig, exported_config
from orchestrator.reporting.exported_evaluations import describe_test
from orchestrator.reporting.provenance import provenance, stage_rows
from orchestrator.reporting.trial_spec import StandaloneSpec
from orchestrator.spec import loading
from orchestrator.spec.writing import to_yaml
from orchestrator.store.sweeps import SweepStore
from orchestrator.store.workspace import remove_private_files

SPEC = "spec.yaml"
CHANGES = "changes.json"
OUTPUTS = "outputs"  # the folder of the files that a trial wrote, in the store and in an export
SAME_SCORE_TOLERANCE = 1e-6  # relative, between a trial's score and that of its retraining


class Export:
    """The export of one trial, by default the winner.

    The constructor checks that the trial has a score and that the folder is new or empty, so that those errors come
    before any training or copying. Then get the weights from `stored_weights`, or by running `retraining_spec` and
    calling `retrained_weights`, and hand them to `write`.

    Attributes:
        folder: Where it is written, or None if the weights are only to be registered.
        record: The trial.
        report: The report that gave its score.
        spec: The spec that runs it again, with the paths at which its files were.
        notes: What the user should be told. The methods add to these.
    """

    def __init__(self, outcome: SweepOutcome, folder: Path | None, trial: str | None = None) -> None:
        self.outcome = outcome
        self.folder = None if folder is None else Path(os.path.abspath(folder.expanduser()))
        self.notes: list[str] = []
        self.record = _find_winner(outcome) if trial in (None, "best") else outcome.find(trial)
        self._scored = score_trial(self.record, outcome.objectives)
        if self._scored.report is None:
            raise SpecError(f"Trial {self.record.id} is {self.record.state} and has no score. Choose another.")
        self.report = self._scored.report
        self._require_empty_folder()

        # Under PBT the weights may have begun in another trial, and the spec starts as that one did.
        self._stages = outcome.stages(self.record, self.report.step)
        self._standalone = StandaloneSpec(outcome, outcome.find(self._stages[0]["trial"]))
        self._recipe = self._standalone.recipe
        self._code = ExportedCode(outcome, self.record)
        # PBT may have replaced the trial's weights with another trial's after its score. For the export, such a trial
        # counts as having stopped at the step of its score.
        was_replaced = any(change["step"] >= self.report.step for change in self.record.changes)
        self._stopped_early = was_replaced or self.record.state != "completed"
        self._last_step = self.report.step if was_replaced else self.record.reports[-1].step

        self.spec = self._standalone.tree(last_step=self._last_step if self._stopped_early else None)
        scheduler = self._standalone.replay_scheduler(self._stages)
        if scheduler:
            self.spec["scheduler"] = scheduler
        self._caveats = list(self._spec_caveats())

    @property
    def saves(self) -> bool:
        """Whether the trial's code can save weights, so that retraining would give some."""
        if self._recipe.saves_on_request or self.record.saves:
            return True
        return any(report.weights for report in self.record.reports)

    @property
    def scratch_name(self) -> str:
        """The name of the folder in which the trial is trained again."""
        return self.record.id

    def identity(self, stored: Weights | None) -> str:
        """Return a text that is the same whenever this result is exported, even if its weights are trained again."""
        report = stored.report if stored else self.report
        return digest([self.record.id, report.step, report.time])

    def describe(self, weights: Weights | None) -> list[str]:
        """Return the sentences that say what is exported."""
        scores = ", ".join(f"{metric} = {score!r}" for metric, score in self.outcome.scores(self._scored).items())
        origin = f"Trial {self.record.id} of {self.outcome.name}: {scores} at step {self.report.step}."
        return [origin, "That is the selecting score, which flatters a winner.", *self.test_score(weights)]

    def test_score(self, weights: Weights | None) -> list[str]:
        """Return a sentence with the score of the exported weights on the test rows, or nothing if there is none."""
        test = weights.record.evaluations_of(weights.report).get(TEST) if weights else None
        return [describe_test(test, self.outcome.metrics)] if test and test["metrics"] else []

    def stored_weights(self, required: bool = True) -> Weights | None:
        """Return the stored weights that go with the score, or None if the trial's code saved none for it.

        If the weights are gone and not `required`, the result is None too. If they are `required`, a sweep with
        `checkpoints.save: last` gives the trial's latest weights instead, and failing that SpecError is raised. A note
        is added where the code saved none, or other weights are given.
        """
        weights = scoring_weights(self.outcome, self.record, self.report)
        if weights:
            if weights.report is not self.report:
                self._caveats.append(self._other_report_caveat(weights))
            return weights
        if self._model_is_in_outputs():
            self.notes.append(
                f"No checkpoint goes with step {self.report.step}, which gave the score. What the trial wrote is in "
                "`outputs`, and it is unknown which step any weights there are of."
            )
            return None
        if not self.saves:
            self.notes.append(f"Trial {self.record.id} saved no checkpoint, so the export has no weights from one.")
            return None
        if not required:
            return None
        last_weights = self._weights_saved_last()
        if last_weights is None:
            raise self._weights_gone_error()
        self.notes.append(
            f"checkpoints.save is last, so these weights are of step {last_weights.report.step} and the score is of "
            f"step {self.report.step}. --retrain makes those."
        )
        return last_weights

    def retraining_spec(self, store: SweepStore, scratch: Path) -> dict[str, Any]:
        """Return the spec that trains the trial again in another store.

        The stored code is written into the empty folder `scratch`, unless the project's own folder will do. Raises
        SpecError if the spec does not load, if an input has changed since the trial ran, or if a file is missing.
        """
        spec = self._spec_in_original_folder()
        obstacles = []
        if spec is None:
            self._code.restore(scratch)
            self._code.link_secret_files(scratch)
            spec = self._code.relocate(self.spec, str(scratch))
            missing_files = self._code.describe_left_out(needed_only=True)
            if missing_files:
                obstacles.append(f"The store lacks {missing_files}. Name the spec, in a folder that has these files.")
        obstacles = obstacles or self._rerun_obstacles(spec)
        if obstacles:
            raise SpecError(" ".join([f"Trial {self.record.id} cannot be retrained.", *obstacles]))
        return spec | {
            "name": store.name,
            "store": store.location.replace("${", "\\${"),  # so that the path is not read as an interpolation
            "tracking": False,
            # A rerun that goes further may be best at a later step, so "best" could drop the weights that are wanted.
            "checkpoints": {"save": "all" if self._rerun_goes_further else "best"},
        }

    def retrained_weights(self, retraining: SweepOutcome) -> Weights:
        """Return a retraining's weights of the step that gave the score, or else the best that it has.

        `retraining` is the outcome of running `retraining_spec`. A note is added for each score that came out
        differently. Raises SweepError if the retraining left no weights.
        """
        retrained = retraining.ranking.order[0]
        record = retrained.trial
        reports = [report for report in record.reports if report.step == self.report.step]
        if retrained.report:
            reports.append(retrained.report)
        candidates = (Weights.of(retraining, record, report) for report in reports)
        weights = next((candidate for candidate in candidates if candidate), None)
        if weights is None:
            message = f"Retraining ended as {record.state}, without weights. {record.error or ''}".strip()
            lacking = [name for name in self._code.secret_files if not os.path.isfile(name)]
            if lacking:
                message += f"\nThe store keeps no secrets. If the trial needs {lacking[0]}, put that in this folder."
            raise SweepError(message)
        for metric in self.outcome.metrics:
            before = self.record.metrics_of(self.report)[metric]
            after = record.metrics_of(weights.report).get(metric, math.nan)
            if not math.isclose(before, after, rel_tol=SAME_SCORE_TOLERANCE):
                self.notes.append(
                    f"Retraining gave {metric} = {format_value(after)}, where the sweep had {format_value(before)}."
                )
        return weights

    def write(self, weights: Weights | None) -> None:
        """Write the export. Its files are gathered in a hidden folder first, so a failure leaves none of them.

        With None for `weights`, no checkpoint is copied. The caveats about the export are added to `notes`. Raises
        SpecError if the folder is no longer empty, and SweepError if it cannot be written.
        """
        self._require_empty_folder()
        if weights and weights.step != weights.report.step:
            self._caveats.append(_other_step_caveat(weights))
        self.notes += self._caveats
        folder = self.folder
        if folder is None:
            return
        if self._standalone.lacks_test_data:
            self.notes.append(f"{SPEC} lacks {self._recipe.keys.test_data}, since no trial has been scored on it yet.")
        self.notes += self._notes_on_missing_files()
        text_files = self._text_files(weights)
        config = self._exported_config(weights, self._own_names(text_files))
        text_files |= config.files
        self.notes += config.notes

        is_new_folder = not folder.exists()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as draft:
                self._fill_draft(Path(draft), weights, text_files)
                for path in list(Path(draft).iterdir()):
                    path.rename(folder / path.name)
        except OSError as error:
            raise SweepError(f"{folder} cannot be written: {error.strerror or error}.") from None
        finally:
            if is_new_folder:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # this succeeds only if nothing has arrived
        self.notes += [f"{SPEC} will not reproduce it here. {text}" for text in self._rerun_obstacles(folder / SPEC)]

    def _spec_in_original_folder(self) -> dict[str, Any] | None:
        """Return the spec with the paths of the project's own folder, or None if the stored code serves better.

        Other nodes may mount that folder, so it is preferred for as long as it holds what the trial ran.
        """
        if not self._code.original:
            return None
        spec = self._code.relocate(self.spec, self._code.original)
        if self._code.needs_original:
            return spec
        has_changed = self.outcome.why_stale(self.record) or self._rerun_obstacles(spec)
        return None if has_changed else spec

    def _notes_on_missing_files(self) -> list[str]:
        missing_files = self._code.describe_left_out()
        if self._code.needs_original:
            return [f"{SPEC} runs the files in {self._code.original}, since the store lacks {missing_files}."]
        if missing_files:
            return [f"`{EXPORTED_CODE}` lacks {missing_files}. Add what {SPEC} needs of that before you run it."]
        return []

    def _own_names(self, text_files: Collection[str]) -> set[str]:
        """Return the names that the export needs for itself, and that no file of the weights can have."""
        return {*text_files, EXPORTED_CODE} if self._code.files else set(text_files)

    def _require_empty_folder(self) -> None:
        """Raise SpecError unless the export's folder is new or empty."""
        if self.folder is None or not os.path.lexists(self.folder):
            return
        if not self.folder.is_dir() or any(self.folder.iterdir()):
            raise SpecError(f"{self.folder} exists, and an export overwrites nothing. Name a new or an empty folder.")

    @property
    def _rerun_goes_further(self) -> bool:
        """Whether the exported spec would train past the step at which the trial stopped early.

        That happens if the recipe has no key for stopping at a given step.
        """
        return self._stopped_early and not self._recipe.keys.hard_stop

    def _staleness_caveats(self) -> Iterator[str]:
        stale_reasons = self.outcome.why_stale(self.record)
        if stale_reasons:
            # The reasons are worded for several trials.
            reasons = "; ".join(stale_reasons).replace("they ", "it ").replace("it were", "it was")
            yield f"Trial {self.record.id} is stale: {reasons}. Today's code may give another score."

    def _spec_caveats(self) -> Iterator[str]:
        """Yield what the user should know before running the spec or using the weights."""
        record = self.record
        yield from self._staleness_caveats()
        if self._scored.breaks_constraints:
            yield f"Trial {record.id} breaks objective.constraints."
        if record.fold is not None:
            yield (
                f"Trial {record.id} trained without the rows of fold {record.fold}, and its score is of those alone. "
                "--refit trains its settings on all rows."
            )
        if len(self._stages) > 1:
            yield f"Its values changed in mid-run. {SPEC} replays that, and {CHANGES} lists each stage."
            last_change_step = self._stages[-1]["from_step"]
            reports_since_change = sum(last_change_step < report.step <= self.report.step for report in record.reports)
            if reports_since_change < max(objective.smooth for objective in self.outcome.objectives):
                yield "Its smoothed score takes in reports from before the last change, so a replay's differs."
        if self._rerun_goes_further:
            ending = "given other weights after" if record.state == "completed" else f"{record.state} at"
            yield (
                f"The trial was {ending} step {self._last_step}. On its own it passes this score at step "
                f"{self.report.step} and runs on, so it may end with another."
            )

    def _other_report_caveat(self, weights: Weights) -> str:
        """Return the caveat for weights of another report than the one that a written `objective.at` has chosen."""
        values = ", ".join(
            f"{name} = {format_value(weights.report.metrics.get(name))}" for name in self.outcome.metrics
        )
        return (
            f"These weights are of step {weights.report.step}, with {values}. The score is of step {self.report.step}, "
            "where the program saved none. Without `objective.at`, only reports with weights give a score."
        )

    def _weights_saved_last(self) -> Weights | None:
        """Return the trial's latest weights if the sweep has `checkpoints.save: last`, and None otherwise."""
        if self._standalone.sweep_spec.get("checkpoints", {}).get("save") != "last":
            return None
        for report in reversed(self.record.reports):
            if report.weights in self.record.checkpoints:
                return Weights.of(self.outcome, self.record, report)
        return None

    def _weights_gone_error(self) -> SpecError:
        """Return the error for weights that are gone, which names the damage if the ledger still lists them."""
        checkpoint = self.record.checkpoints.get(self.report.weights or "")
        damage = self.outcome.store.checkpoint_damage(checkpoint) if checkpoint else None
        detail = f": {damage}" if damage else ""
        return SpecError(
            f"The weights of trial {self.record.id} are gone{detail}. Add --retrain to make them again, "
            "or --no-weights for the spec alone."
        )

    def _model_is_in_outputs(self) -> bool:
        """Tell whether any model that the trial saved must be looked for among its output files.

        That is so if it wrote such files, and the sweep had no way to take a checkpoint at the report that gave the
        score.
        """
        if self._recipe.saves_on_request or self.report.saves:
            return False
        if self.record.saves and not self._recipe.saves_unasked:  # its code saves through `trial.report`
            return False
        store = self.outcome.store
        return bool(store.files.list(store.trial_folder(self.record.id, OUTPUTS)))

    def _rerun_obstacles(self, spec: dict[str, Any] | Path) -> list[str]:
        """Return why a spec would not repeat the trial here: it does not load, or an input has changed."""
        try:
            inputs = loading.load(spec).cells[0].first.inputs
        except SpecError as error:
            return [problem.message for problem in error.problems]
        obstacles = []
        for key, present in inputs.items():
            # An input's identity is what stands for it in the trial's id. Unless the input has a digest of its content
            # or is absent, that is only the spelling of its path, which says nothing about a change.
            identity_shows_content = bool(present.content) or present.identity == "absent"
            stored_identity = self.record.inputs.get(key, present.identity)
            if identity_shows_content and stored_identity != present.identity:
                obstacles.append(f"The content of {key} has changed since the trial ran.")
        return obstacles

    def _text_files(self, weights: Weights | None) -> dict[str, str]:
        """Return the text of each file that goes beside the weights, by its name."""
        comments = self.describe(weights)
        checkout = self.outcome.checkout_of(self.record)
        if checkout:
            comments.append(checkout.sentence)
        comments += self._caveats
        project = self._code.original if self._code.needs_original else None
        spec = self._code.relocate(self.spec, project or EXPORTED_CODE)
        header = "".join(f"# {' '.join(printable(comment).splitlines())}\n" for comment in comments)
        files = {SPEC: header + to_yaml(spec), PROVENANCE: _json_text(self._provenance(weights))}
        if len(self._stages) > 1:
            files[CHANGES] = _json_text(stage_rows(self._stages))
        return files

    def _provenance(self, weights: Weights | None) -> dict[str, Any]:
        return provenance(self.outcome, self._scored, self._stages, self._standalone.hub_pins(), weights)

    def _exported_config(self, weights: Weights | None, text_names: Collection[str]) -> ExportedConfig:
        """Return a script's config file with the values that gave the score, under a name that no other file has."""
        stage = self._stages[-1]
        settings = stage["config"] or self.outcome.find(stage["trial"]).config
        weight_names = weights.outcome.store.files.list(weights.folder) if weights else {}
        return exported_config(self.outcome.store, self.record, settings, taken_names={*text_names, *weight_names})

    def _fill_draft(self, draft: Path, weights: Weights | None, text_files: dict[str, str]) -> None:
        """Put the export's files into `draft`, the hidden folder in which `write` gathers them.

        These are the weights, the code and the text files, and the trial's outputs if its model may be among them.
        """
        if weights:
            _copy_weights(weights, draft, reserved_names=self._own_names(text_files))
        self._code.restore(draft / EXPORTED_CODE)
        # Code that never offered to save leaves only what its training loop wrote, which may not be the whole model.
        has_whole_checkpoint = weights is not None and self.record.saves
        needs_outputs = self._model_is_in_outputs() and not has_whole_checkpoint
        if needs_outputs and not (draft / OUTPUTS).exists():  # the weights may have brought a folder of that name
            store = self.outcome.store
            store.files.download(store.trial_folder(self.record.id, OUTPUTS), draft / OUTPUTS)
            if weights:
                self.notes.append("`outputs` has all else that the trial wrote. Weights there may be of other steps.")
        for name, text in text_files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _find_winner(outcome: SweepOutcome) -> TrialRecord:
    """Return a sweep's best trial. Raises SweepError if it has none, and SpecError if each block has its own."""
    blocks = outcome.ranking.blocks
    if len(blocks) > 1 and any(block.best for block in blocks):
        choices = "".join(f"\n  {_describe_winner(outcome, block)}" for block in blocks)
        raise SpecError(f"{outcome.name} has `blocks`, so it has no single winner. Choose one block's:{choices}")
    if outcome.best is not None:
        return outcome.find(outcome.best)
    nearest = next((scored for scored in outcome.ranking.order if scored.tier is Tier.INFEASIBLE), None)
    if nearest:
        raise SweepError(
            f"{outcome.name} has no winner, since no trial is known to meet objective.constraints. "
            f"To export the nearest, add --trial {nearest.trial.id}."
        )
    if any(scored.losses for scored in outcome.ranking.order):
        raise SweepError(f"{outcome.name} has no winner, since its trials failed or diverged. Name one with --trial.")
    raise SweepError(f"No trial of {outcome.name} has a score, so there is nothing to export.")


def _describe_winner(outcome: SweepOutcome, block: Ranking) -> str:
    """Return a block's values with the option that exports its winner."""
    values = outcome.replicates.grid.block_values(block.order[0].trial.params)
    name = " ".join(f"{key}={format_value(value)}" for key, value in values.items())
    return f"{name}: --trial {block.best.trial.id}" if block.best else f"{name}: no winner"


def _other_step_caveat(weights: Weights) -> str:
    """Return the caveat for weights that a program saved by itself, at an unknown step or not at the score's."""
    score_step = f"The score is of step {weights.report.step}"
    if weights.step is None:
        return (
            f"It is unknown which step these weights are of. {score_step}, but it saved too far from its reports, "
            "too fast to follow, or outside its own folder."
        )
    return (
        f"These weights are of step {weights.step}. {score_step}, but it saved none there, or saved again before "
        "they were copied."
    )


def _copy_weights(weights: Weights, draft: Path, reserved_names: Collection[str]) -> None:
    """Copy a checkpoint's files into the draft, without those that only the sweep needs.

    They go at the top, where `from_pretrained(folder)` looks. If one has a reserved name, which is the name of one
    of the export's own files, all go under `weights/`. Raises SweepError if files vanish during the copy.
    """
    files = weights.outcome.store.files
    stored_names = files.list(weights.folder).keys()
    has_name_clash = any(name.partition("/")[0] in reserved_names for name in stored_names)
    target = draft / "weights" if has_name_clash else draft
    files.download(weights.folder, target)
    copied_names = {path.relative_to(target).as_posix() for path in target.rglob("*")}
    if stored_names - copied_names:
        raise SweepError("The running sweep deleted these weights while they were copied. Export again.")
    remove_private_files(target)


def _json_text(document: object) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
