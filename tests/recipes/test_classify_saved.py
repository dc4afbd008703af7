"""What `classify` saves is what plain transformers loads, and what a later trial starts from."""

import json
import shutil

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.records import Warned
from orchestrator.spec.loading import load
from tests.support import samples
from tests.support.local import run_trial

pytestmark = pytest.mark.slow

ORDER = ["torn", "glad", "sad"]  # which is not the sorted one
MEANINGS = {
    "single_label": {name: name for name in ORDER},
    "multi_label": {"glad": ["x"], "sad": ["x", "y"], "torn": []},
    "regression": {"glad": 1.5, "sad": -1, "torn": 0},
}
INDICES = {name: index for index, name in enumerate(ORDER)}
TRAINING = {"train.duration": 120, "train.batch_size": 16, "train.eval_every": 120, "train.hard_stop": 120}


def distinct_rows():
    """Return rows for training and for validation, with no text in common."""
    # The word that gives the label away goes first, where no length cuts it off.
    label_by_text = {" ".join(reversed(text.split())): name for text, name in samples.labelled_rows(260)}
    rows = list(label_by_text.items())
    return {"train": rows[40:], "validation": rows[:40]}


def write_tables(folder, meaning, **rows_by_split):
    """Write both tables with these labels for the sample's classes, and return their keys."""
    folder.mkdir(exist_ok=True)
    keys = {}
    for split, rows in (distinct_rows() | rows_by_split).items():
        path = folder / f"{split}.jsonl"
        records = [{"first": "the day", "text": text, "label": meaning[name]} for text, name in rows if name in meaning]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        keys[f"data.{split}"] = str(path)
    return keys


def saved_classes(folder):
    return list(json.loads((folder / "config.json").read_text())["id2label"].values())


def scores(outcome):
    return {name: value for name, value in outcome.metrics.items() if name.startswith("eval/")}


def starting_from(way, outcome):
    """Return the keys that only score what a trial has saved."""
    keys = {
        "name": {"model.name": str(outcome.weights), "model.pretrained": True},
        "export": {"train.load.path": str(outcome.weights)},
        "checkpoint": {
            "train.load.path": str(outcome.checkpoint),
            "train.load.trainer": False,
            "train.load.optimizer": False,
        },
    }
    return {"train.duration": 0, "train.batch_size": 16, **keys[way]}


@pytest.fixture
def spec(tmp_path):
    return {"name": "s", **samples.classify(tmp_path)}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A trial with its classes in ORDER, and a length that cuts some texts."""
    folder = tmp_path_factory.mktemp("tuned")
    keys = write_tables(folder, MEANINGS["single_label"]) | {"data.labels": ORDER, "data.max_length": 10}
    return run_trial(folder, samples.classify(folder), TRAINING | keys)


def with_config(outcome, folder, **changes):
    """Return the keys that start from a copy of an export, whose config has these changes."""
    shutil.copytree(outcome.weights, folder)
    path = folder / "config.json"
    settings = json.loads(path.read_text()) | changes
    path.chmod(0o644)
    path.write_text(json.dumps(settings))
    return starting_from("name", outcome) | {"model.name": str(folder)}


@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize("task", list(MEANINGS))
def test_an_export_has_its_score_under_plain_transformers_and_in_a_later_trial(tmp_path, spec, task, is_pair):
    keys = write_tables(tmp_path, MEANINGS[task]) | {"data.task": task}
    if is_pair:
        keys |= {"data.text": "first", "data.text_pair": "text"}
    outcome = run_trial(tmp_path, spec, TRAINING | keys | {"data.max_length": 13 if is_pair else 10})

    texts, names = zip(*distinct_rows()["validation"], strict=True)
    columns = [["the day"] * len(texts), list(texts)] if is_pair else [list(texts)]
    labels = [MEANINGS[task][name] for name in names]
    tokenizer = AutoTokenizer.from_pretrained(outcome.weights)
    model = AutoModelForSequenceClassification.from_pretrained(outcome.weights)
    inputs = tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits.numpy()
    classes = model.config.id2label
    if task == "regression":
        metric = "eval/rmse"
        expected = numpy.sqrt(numpy.mean((logits[:, 0] - labels) ** 2))
        assert expected < outcome.metrics["eval/baseline_rmse"] == pytest.approx(numpy.std(labels))
    else:
        if task == "single_label":
            predicted = [classes[index] for index in logits.argmax(1)]
        else:
            predicted = [[classes[index] for index in numpy.flatnonzero(row > 0)] for row in logits]
        metric = "eval/accuracy"
        expected = numpy.mean([guess == label for guess, label in zip(predicted, labels, strict=True)])
        assert expected > outcome.metrics["eval/baseline_accuracy"] == max(map(labels.count, labels)) / len(labels)
    assert outcome.metrics[metric] == pytest.approx(expected, abs=1e-5)

    for way in ("name", "export", "checkpoint"):
        assert scores(run_trial(tmp_path, spec, keys | starting_from(way, outcome))) == scores(outcome)


@pytest.mark.parametrize("way", ["name", "export", "checkpoint"])
@pytest.mark.parametrize("meaning", [MEANINGS["single_label"], {name: name.upper() for name in ORDER}, INDICES])
def test_the_saved_order_of_classes_is_kept(tmp_path, spec, tuned, way, meaning):
    outcome = run_trial(tmp_path, spec, write_tables(tmp_path, meaning) | starting_from(way, tuned))
    assert scores(outcome) == scores(tuned)
    assert saved_classes(outcome.weights) == ORDER


def test_a_class_that_only_the_head_and_the_validation_rows_have_is_scored(tmp_path, spec, tuned):
    only_sad = [row for row in distinct_rows()["train"] if row[1] == "sad"]
    keys = write_tables(tmp_path, MEANINGS["single_label"], train=only_sad)
    assert scores(run_trial(tmp_path, spec, keys | starting_from("name", tuned))) == scores(tuned)
    load(spec, keys | {"model.name": "some/classifier", "model.pretrained": True})  # whose head only a trial can see


@pytest.mark.parametrize("way", ["name", "export", "checkpoint"])
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"data.labels": sorted(ORDER)}, r"another order.*`data.labels: \[torn, glad, sad\]`"),
        ({"data.task": "multi_label"}, "`data.task: single_label`"),
    ],
)
def test_a_conflicting_key_is_refused_by_the_plan(tmp_path, spec, tuned, way, keys, said):
    with pytest.raises(SpecError, match=said):
        load(spec, write_tables(tmp_path, MEANINGS["single_label"]) | starting_from(way, tuned) | keys)


def test_a_head_without_names_needs_them_from_the_spec(tmp_path, spec, tuned):
    generic = {index: f"LABEL_{index}" for index in range(3)}
    start = with_config(tuned, tmp_path / "generic", id2label=generic, label2id=None)
    keys = write_tables(tmp_path, MEANINGS["single_label"]) | start
    with pytest.raises(SpecError, match=r"data.labels.*model.head"):
        load(spec, keys)
    assert scores(run_trial(tmp_path, spec, keys | {"data.labels": ORDER})) == scores(tuned)
    assert scores(run_trial(tmp_path, spec, start | write_tables(tmp_path / "indices", INDICES))) == scores(tuned)


def test_a_head_for_other_classes_gives_way_only_where_a_new_one_is_trained(tmp_path, spec, tuned):
    keys = write_tables(tmp_path, {"glad": "a", "sad": "b", "torn": "c"})
    outcome = run_trial(tmp_path, spec, keys | starting_from("name", tuned) | {"train.duration": 1})
    assert saved_classes(outcome.weights) == ["a", "b", "c"]
    assert "It gets a new head" in outcome.of(Warned)[0].text
    assert outcome.tensors()["classifier.weight"].abs().max() < tuned.tensors()["classifier.weight"].abs().max() / 2
    for refused in (starting_from("name", tuned), starting_from("export", tuned) | {"train.duration": 1}):
        with pytest.raises(SpecError, match=r"has a head for the classes \[torn, glad, sad\]"):
            load(spec, keys | refused)


def test_a_new_head_can_be_asked_for(tmp_path, spec, tuned):
    keys = write_tables(tmp_path, MEANINGS["single_label"]) | {"model.head": "new"}
    outcome = run_trial(tmp_path, spec, keys | starting_from("name", tuned))
    changed = {name for name, tensor in outcome.tensors().items() if not tensor.equal(tuned.tensors()[name])}
    assert changed == {"classifier.weight", "classifier.bias"}
    assert (saved_classes(outcome.weights), outcome.of(Warned)) == (sorted(ORDER), [])
    with pytest.raises(SpecError, match="model.head is new"):
        load(spec, keys | starting_from("export", tuned))


def test_a_classifier_on_the_hub_keeps_its_head(tmp_path, hub_model):
    path = tmp_path / "a.csv"
    path.write_text("text,label\n" + "".join(f"wonderful {n},positive\nterrible {n},negative\n" for n in range(8)))
    name = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    spec = {"recipe": "classify", "model.name": name, "data": {"train": str(path), "validation_fraction": 0.5}}
    assert run_trial(tmp_path, spec, {"train.duration": 0}).metrics["eval/loss"] < 0.01


def test_a_paused_trial_resumes_with_the_kept_order(tmp_path, spec, tuned):
    keys = write_tables(tmp_path, MEANINGS["single_label"]) | starting_from("name", tuned) | {"train.duration": 6}
    paused = run_trial(tmp_path, spec, keys, pause_at=2)
    assert scores(run_trial(tmp_path, spec, keys, resume=paused)) == scores(run_trial(tmp_path, spec, keys))


def test_a_checkpoint_that_records_no_classes_is_not_guessed_at(tmp_path, spec, tuned):
    folder = shutil.copytree(tuned.checkpoint, tmp_path / "old")
    path = folder / "trainer.json"
    path.chmod(0o644)
    manifest = json.loads(path.read_text())
    del manifest["task"]
    path.write_text(json.dumps(manifest))
    keys = write_tables(tmp_path, MEANINGS["single_label"]) | starting_from("checkpoint", tuned)
    keys["train.load.path"] = str(folder)
    assert scores(run_trial(tmp_path, spec, keys)) == scores(tuned)  # by the data.labels of its spec
    manifest["config"]["data"]["labels"] = None
    path.write_text(json.dumps(manifest))
    with pytest.raises(TrialError, match="does not say which is which"):
        run_trial(tmp_path, spec, keys)


def test_loaded_weights_run_with_their_own_tokenizer_and_config_or_not_at_all(tmp_path, spec):
    capitals = {split: [(text.title(), name) for text, name in rows] for split, rows in distinct_rows().items()}
    keys = write_tables(tmp_path, MEANINGS["single_label"], **capitals)
    saved = run_trial(tmp_path, spec, keys | {"data.tokenizer_kwargs.do_lower_case": False, "train.hard_stop": 6})
    again = run_trial(tmp_path, spec, keys | starting_from("export", saved))
    assert scores(again) == pytest.approx(scores(saved))
    with pytest.raises(TrialError, match="another tokenizer.*do_lower_case"):
        run_trial(tmp_path, spec, keys | starting_from("checkpoint", saved))
    with pytest.raises(TrialError, match="model.overrides.hidden_act: gelu"):
        run_trial(tmp_path, spec, keys | starting_from("export", saved) | {"model.overrides.hidden_act": "relu"})


def test_a_tokenizer_that_loses_capitalized_words_is_refused(tmp_path, spec):
    (tmp_path / "bert/tokenizer_config.json").write_text('{"do_lower_case": false}')
    keys = write_tables(tmp_path, INDICES, train=[(text.title(), name) for text, name in distinct_rows()["train"]])
    with pytest.raises(TrialError, match="do_lower_case: true"):
        run_trial(tmp_path, spec, keys)
    assert not run_trial(tmp_path, spec, keys | {"data.tokenizer_kwargs.do_lower_case": True}).of(Warned)


def test_missing_weights_of_the_encoder_are_not_drawn_in_silence(tmp_path, spec, tuned):
    keys = write_tables(tmp_path, MEANINGS["single_label"]) | with_config(tuned, tmp_path / "holed")
    path = tmp_path / "holed/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if ".layer.1." not in name}
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(TrialError, match="lacks 16 of the encoder's tensors"):
        run_trial(tmp_path, spec, keys)
