"""`data.test` is scored as validation is, and has no bearing on any trial."""

import csv
import shutil

import pytest

import orchestrator
from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.evaluation import TEST
from orchestrator.core.records import Log
from orchestrator.spec.loading import load
from tests.support import samples
from tests.support.local import run_trial, score_test
from tests.support.piped import run_chain, run_sweep

HEADERS = {"gpt": ("text", "label"), "classify": ("text", "label"), "chat": ("instruction", "output")}
DISTINCT = list(dict(samples.labelled_rows(400)).items())
TRAIN, VALIDATION, OTHER, UNSEEN = DISTINCT[:60], DISTINCT[60:90], DISTINCT[90:120], DISTINCT[120:160]
WITHOUT_INTERVAL = {"perplexity_per_example", "distinct_predictions"}


def write(spec, path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([HEADERS[spec["recipe"]], *rows])
    return str(path)


def spec_of(folder, recipe, relabel=lambda text, label: label, **tables):
    spec = getattr(samples, recipe)(folder)
    for split, rows in {"train": TRAIN, "validation": VALIDATION, **tables}.items():
        rows = [(text, relabel(text, label)) for text, label in rows]
        spec["data"][split] = write(spec, folder / f"{split}.csv", rows)
    return spec


def planned(spec, **overrides):
    return load({"name": "s", **spec}, overrides)


CASES = {
    "gpt": ("gpt", {}, {}),
    "gpt under mup": ("gpt", {}, {"model.parametrization": "mup", "model.base_width": 8}),
    "single label": ("classify", {}, {}),
    "several labels": ("classify", {"relabel": lambda text, label: [label, *["long"] * (len(text) > 20)]}, {}),
    "regression": ("classify", {"relabel": lambda text, label: len(text) / 7}, {"data.task": "regression"}),
    "bleu": ("chat", {}, {"evaluation.metric": "bleu", "generation.max_new_tokens": 2}),
}


@pytest.mark.parametrize(("recipe", "labels", "keys"), CASES.values(), ids=CASES)
def test_rows_get_the_same_metrics_as_test_rows_as_in_validation(tmp_path, recipe, labels, keys):
    trained = run_trial(tmp_path, spec_of(tmp_path, recipe, **labels), keys)
    swapped = spec_of(tmp_path, recipe, **labels, validation=OTHER, test=VALIDATION)
    found = score_test(tmp_path, swapped, trained.weights, keys)
    expected = {name[5:]: value for name, value in trained.metrics.items() if name.startswith("eval/")}
    assert found.metrics == pytest.approx(expected, abs=1e-5)
    assert found.sample == {"gpt": "30 documents", "classify": "30 rows", "chat": "30 conversations"}[recipe]
    assert set(found.intervals) == {name for name in expected if "baseline" not in name} - WITHOUT_INTERVAL
    for name, (low, high) in found.intervals.items():
        assert low <= found.metrics[name] <= high and low < high


@pytest.mark.parametrize("recipe", HEADERS)
def test_rows_that_training_or_validation_has_are_left_out_and_counted(tmp_path, recipe):
    spec = spec_of(tmp_path, recipe, test=UNSEEN)
    trained = run_trial(tmp_path, spec)
    clean = score_test(tmp_path, spec, trained.weights)
    spec = spec_of(tmp_path, recipe, test=[*TRAIN[:3], *UNSEEN, *VALIDATION[:2]])
    found = score_test(tmp_path, spec, trained.weights)
    assert found.metrics == pytest.approx(clean.metrics)
    assert found.sample.startswith("40 of 45 ")
    with pytest.raises((SpecError, TrialError), match=r"3 of 3 rows for the test.*none is left to score"):
        score_test(tmp_path, spec_of(tmp_path, recipe, test=TRAIN[:3]), trained.weights)


@pytest.mark.parametrize("recipe", ["classify", "chat"])
def test_copies_of_a_row_do_not_narrow_an_interval(tmp_path, recipe):
    spec = spec_of(tmp_path, recipe, test=UNSEEN)
    trained = run_trial(tmp_path, spec)
    once = score_test(tmp_path, spec, trained.weights)
    repeated = score_test(tmp_path, spec_of(tmp_path, recipe, test=UNSEEN * 4), trained.weights)
    for name, interval in once.intervals.items():
        assert repeated.intervals[name] == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize("recipe", HEADERS)
def test_the_test_rows_change_no_trial(tmp_path, recipe):
    without = spec_of(tmp_path, recipe)
    trained = run_trial(tmp_path, without)
    cache = trained.store.files.local("")
    ids = set()
    for rows in (UNSEEN, OTHER):
        loaded = planned(spec_of(tmp_path, recipe, test=rows))
        trial = loaded.cells[0].first
        assert trial.definition() == planned(without).cells[0].first.definition()
        assert "data.test" not in trial.inputs
        ids.add(loaded.evaluation(trial, TEST).id)
    assert len(ids) == 2
    before = set(cache.rglob("*.npz")) | set(cache.rglob("*.bin"))
    outcome = run_trial(tmp_path, spec_of(tmp_path, recipe, test=OTHER), tested=trained.weights)
    added = (set(cache.rglob("*.npz")) | set(cache.rglob("*.bin"))) - before
    assert [path.stem for path in added] == ["test"]  # the training data was not prepared again
    assert not outcome.of(Log)


@pytest.mark.parametrize("recipe", HEADERS)
def test_a_checkpoint_scores_as_its_export_does(tmp_path, recipe):
    spec = spec_of(tmp_path, recipe, test=UNSEEN)
    keys = {"train.hard_stop": 3}
    trained = run_trial(tmp_path, spec, keys)
    exported = score_test(tmp_path, spec, trained.weights, keys)
    assert score_test(tmp_path, spec, trained.checkpoint, keys).metrics == pytest.approx(exported.metrics, abs=1e-5)


def test_two_sharded_workers_give_the_score_of_one(tmp_path):
    spec = spec_of(tmp_path, "gpt", test=UNSEEN)
    weights = run_trial(tmp_path, spec).weights
    sharded = score_test(tmp_path, spec, weights, {"train.strategy": "zero3"}, workers=2)
    assert sharded.metrics == pytest.approx(score_test(tmp_path, spec, weights).metrics, abs=1e-4)


@pytest.mark.parametrize("recipe", HEADERS)
def test_plan_finds_a_missing_file_a_missing_column_and_a_file_of_another_split(tmp_path, recipe):
    spec = spec_of(tmp_path, recipe)
    (tmp_path / "odd.csv").write_text("a,b\n1,2\n")
    shutil.copy(spec["data"]["train"], tmp_path / "copy.csv")
    mistakes = {
        "absent.csv": r"data.test is \S+absent.csv, which",
        "odd.csv": r"odd.csv.* no column",
        "validation.csv": "is also part of data.validation",
        "copy.csv": "60 of 60 rows.* none is left to score",
    }
    for name, message in mistakes.items():
        with pytest.raises(SpecError, match=message):
            planned(spec, **{"data.test": str(tmp_path / name)})


@pytest.mark.parametrize("label", ["angry", ["glad", "sad"]])
def test_plan_refuses_a_test_label_that_the_head_cannot_give(tmp_path, label):
    spec = spec_of(tmp_path, "classify", test=[*UNSEEN, ("so so", label)])
    with pytest.raises(SpecError, match=r"test.csv:42: this row has the label .* take them out of data.test"):
        planned(spec)


def test_plan_warns_of_a_test_label_that_only_a_head_on_the_hub_could_have(tmp_path):
    spec = spec_of(tmp_path, "classify", test=[*UNSEEN, ("so so", "angry")])
    spec["model"] = {"name": "some/model"}
    loaded = planned(spec)
    [notice] = loaded.evaluation(loaded.cells[0].first, TEST).notices
    assert "'angry', which no training or validation row has" in notice.problem.message


def test_a_kept_head_is_tested_on_a_class_that_training_lacks(tmp_path):
    spec = spec_of(tmp_path, "classify")
    first = run_trial(tmp_path, spec)
    spec = spec_of(
        tmp_path,
        "classify",
        train=[row for row in TRAIN if row[1] != "sad"],
        validation=[row for row in OTHER if row[1] != "sad"],
        test=VALIDATION,
    )
    spec["model"] = {"name": str(first.weights)}
    unchanged = run_trial(tmp_path, spec, {"train.duration": 0})
    found = score_test(tmp_path, spec, unchanged.weights, {"train.duration": 0})
    assert found.metrics["loss"] == pytest.approx(first.metrics["eval/loss"])


def test_a_character_without_a_token_is_named(tmp_path):
    spec = spec_of(tmp_path, "gpt", test=[*UNSEEN, ("zzz", "")])
    with pytest.raises(TrialError, match=r"has no token for them: 'z'"):
        score_test(tmp_path, spec, run_trial(tmp_path, spec).weights)


@pytest.mark.parametrize("name", ["train", "train[:10%]", "validation"])
def test_a_split_on_the_hub_that_trains_or_selects_is_refused(tmp_path, name):
    spec = samples.gpt(tmp_path)
    spec["data"] = {"path": "some/set", "test": name}
    with pytest.raises(SpecError, match="data.test has .*, which is also data"):
        planned(spec)


@pytest.mark.slow
def test_a_finished_sweep_with_folds_is_tested_and_tested_again_without_training(tmp_path):
    def run(**tables):
        keys = {"folds": 2, "space": {"optimizer.weight_decay": [0, 5]}}
        results = run_sweep(tmp_path, spec_of(tmp_path, "gpt", **tables) | keys)
        return results, {record.id: record.reports for record in results.outcome.history.trials.values()}

    untested, reports = run()
    estimates = set()
    for rows in (UNSEEN, OTHER):
        tested, reports_now = run(test=rows)
        assert (tested.best, reports_now) == (untested.best, reports)
        assert tested.answer["estimate"]["from"] == "test"
        estimates.add(tested.answer["estimate"]["value"])
    assert (len(reports), len(estimates)) == (4, 2)


def test_other_test_rows_change_no_choice_of_a_sampler_a_scheduler_retention_or_a_chain(tmp_path):
    def choices(name, rows):
        """Run a search, and a second sweep that takes its winner, into an empty store."""
        base = spec_of(tmp_path, "gpt", test=rows) | {"store": str(tmp_path / name), "tracking": False}
        search = {"space": {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}}, "search": {"trials": 12}}
        search |= {"scheduler": "asha", "checkpoints.keep": 1, "limits.concurrency": 1}
        second = {
            "name": "second",
            "needs": {"first": base | search},
            "optimizer": {"lr": "${best:first,optimizer.lr}"},
        }
        run_chain(tmp_path, base | second | {"seed": 1})
        sweeps = [orchestrator.results(folder) for folder in sorted((tmp_path / name).glob("*second*"))]
        trials = [trial for results in sweeps for trial in results.trials]
        made = [(trial["id"], trial["state"], trial["score"], bool(trial["checkpoint"])) for trial in trials]
        return made, [results.answer["estimate"]["value"] for results in sweeps]

    made, estimates = choices("one", UNSEEN)
    made_with_other_rows, other_estimates = choices("other", [(text[::-1], label) for text, label in OTHER])
    assert made == made_with_other_rows and len(made) == 13
    assert all(one != other for one, other in zip(estimates, other_estimates, strict=True))
