"""A split of several files."""

import json
import shutil

import numpy
import pytest

from orchestrator.core.errors import SpecError
from orchestrator.spec.loading import load
from tests.support import samples
from tests.support.local import run_trial

ROWS = [json.dumps({"text": text, "label": label}) + "\n" for text, label in samples.labelled_rows(60)]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def put(folder, *names):
    """Each file gets its share of the rows."""
    for name, rows in zip(names, numpy.array_split(ROWS, len(names)), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(rows))


def planned(**data):
    return load({"name": "splits", "recipe": "classify", "data": data}).cells[0].first


def test_every_spelling_of_the_same_files_is_one_trial(here):
    put(here, "set/train-00000-of-00002.jsonl", "set/train-00001-of-00002.jsonl")
    for beside in ("README.md", "_SUCCESS", ".train.crc", "dataset_info.json"):
        (here / "set" / beside).write_text("{}")
    shutil.copytree(here / "set", here / "hub/data")
    first, second = (f"set/train-0000{at}-of-00002.jsonl" for at in (0, 1))
    spellings = [{"train": x} for x in ("set", "set/*", "**/set/*.jsonl", [first, second], [first, "hub/data/*1-of*"])]
    assert len({planned(**data).id for data in (*spellings, {"path": "set"}, {"path": "hub"})}) == 1
    assert planned(train=[second, first]).id != (before := planned(train="set").id)
    (here / second).write_text(ROWS[0])
    assert planned(train="set").id != before


def test_one_file_keeps_its_id(here):
    put(here, "set/a[1].jsonl")
    assert len({planned(train=x).id for x in ("set/a[1].jsonl", ["set/a[1].jsonl"], "set", "set/*.jsonl")}) == 1


def test_a_data_set_folder_gives_each_split_its_own_files(here):
    put(
        here,
        "set/train/part-0.jsonl",
        "set/train/part-1.jsonl",
        "set/dev_0.jsonl",
        "set/test.jsonl",
    )
    data = planned(path="set").config.data
    assert (data.train, data.validation) == (
        [f"{here}/set/train/part-{x}.jsonl" for x in (0, 1)],
        f"{here}/set/dev_0.jsonl",
    )
    put(here, "plain/train.jsonl", "plain/dev.jsonl")
    assert planned(path="plain").config.data.validation is None


@pytest.mark.parametrize(
    ("files", "data", "said"),
    [
        (["train.jsonl", "test.jsonl"], {"train": "set"}, "several splits"),
        (["a.jsonl", "val/a.jsonl"], {"train": "set/**/*.jsonl"}, "several splits"),
        (["a.jsonl", "a.json"], {"train": "set"}, "several formats"),
        (["a.jsonl", "b.xlsx"], {"train": "set"}, "no known format: b.xlsx"),
        (["a.jsonl", "b.jsonl"], {"train": "set", "validation": "set/b.jsonl"}, "also part of data.train"),
        (["a.jsonl", "b.jsonl"], {"train": ["set", "set/b.jsonl"]}, "b.jsonl twice"),
        (["a.jsonl"], {"train": ["set/a.jsonl", "set/*.csv"]}, r"has set/\*.csv, which matches no file"),
        (["en/train.jsonl", "fr/train.jsonl"], {"path": "set"}, "several folders: en/, fr/"),
        (["train-0.jsonl", "train-extra.jsonl"], {"path": "set"}, "may or may not include train-extra"),
        (["a.jsonl", "_delta_log/0.json"], {"train": "set"}, "a Delta table"),
        (["a.jsonl", "b.csv"], {"train": "set/*"}, "b.csv has no column text"),
    ],
)
def test_doubtful_ones_are_refused(here, files, data, said):
    put(here / "set", *files)
    with pytest.raises(SpecError, match=said):
        planned(**data)


def test_shards_train_as_their_rows_in_one_file_do(here):
    spec = samples.classify(here)
    put(here, "whole.jsonl")
    put(here, "set/0.jsonl", "set/_1.jsonl", "set/license.jsonl")
    (here / "set/3.jsonl").touch()
    whole, parts = (run_trial(here, spec, {"data.train": x}).metrics for x in ("whole.jsonl", "set"))
    assert whole == parts


def test_shards_of_tokens_are_joined(here):
    tokens = numpy.random.default_rng(0).integers(50, size=400).astype("uint16")
    for name, part in (("whole", tokens), ("part-0", tokens[:133]), ("part-1", tokens[133:])):
        part.tofile(here / f"{name}.bin")
    keys = {"data.tokenizer": str(samples.tiny_bert(here / "bert")), "model.vocab_size": 64, "train.duration": 2}
    whole, parts = (run_trial(here, samples.gpt(here), {**keys, "data.train": x}) for x in ("whole.bin", "part-*"))
    assert whole.metrics == parts.metrics


def test_shards_on_s3(project, s3):
    from orchestrator.store.backends.factory import open_files

    put(project.folder, "set/train-0.jsonl", "set/train-1.jsonl")
    open_files(s3).upload({f"set/data/{path.name}": path for path in project.folder.glob("set/*")})
    spellings = [{"train": f"{s3}/set/{x}"} for x in ("data", "data/", "*/train-?.jsonl", "**/*.jsonl")]
    assert len({planned(**data).id for data in (*spellings, {"path": f"{s3}/set"})}) == 1
    space = {"data.train": ["set", f"{s3}/set/data/*.jsonl"]}
    project.write("sweep.yaml", samples.classify(project.folder) | {"space": space, "tracking": False})
    local, remote = project.run().trials
    assert local["metrics"]["eval/loss"] == remote["metrics"]["eval/loss"]
