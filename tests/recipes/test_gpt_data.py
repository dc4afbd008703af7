"""The recipe `gpt` tokenizes as its tokenizer does, and never scores a document that it trains on."""

import json
import random
from types import SimpleNamespace

import numpy
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

import orchestrator
from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.records import Warned
from orchestrator.core.values import digest
from orchestrator.outcomes.migrations import gpt as corrections
from orchestrator.recipes.gpt import data, documents, tokenizing
from orchestrator.recipes.gpt.config import Data
from orchestrator.training import chunks, encoders
from tests.support import samples
from tests.support.local import run_trial

pytestmark = pytest.mark.slow
PYTHIA = "EleutherAI/pythia-14m"
DOCUMENTS = [f"Document {number:03} is about {'the same thing, ' * (number % 3)}no more." for number in range(100)]
FRAGMENTS = [
    *(" ", "  ", " " * 30, "\n", "\n\n", "\r\n", "\t", "\x1c", "\x85", "\xa0", "\u2000", "\u180e", "\u200b", "\u3000"),
    *("the", "cat", "'s", "'", "ll", "12", "3456", ".", "?!", "e", "\u0301", "\u1100", "\u1161", "日本語", "🙂", "\0"),
    *("<|endoftext|>", "<|", "New", "York", "<mask>"),
]


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs a trial with these keys under `data`, and gives its corpus and its warnings."""
    corpora = []
    real_load = data.load

    def recording_load(config, trial):
        corpora.append(real_load(config, trial))
        return corpora[-1]

    def load(folder=tmp_path, **keys):
        overrides = {f"data.{name}": value for name, value in keys.items()}
        outcome = run_trial(folder, samples.gpt(tmp_path), {**overrides, "train.duration": 1})
        return corpora[-1], [warning.text for warning in outcome.of(Warned) if "left out" in warning.text]

    monkeypatch.setattr(data, "load", recording_load)
    monkeypatch.setattr(tokenizing, "CHARACTERS_PER_CHUNK", 300)
    monkeypatch.setattr(documents, "TOKENS_PER_CHUNK", 7)
    monkeypatch.setattr(documents, "DOCUMENTS_PER_CHUNK", 9)
    return load


def text_of(corpus, windows):
    text = AutoTokenizer.from_pretrained(corpus.tokenizer).decode(windows.stretches[0].tolist())
    return text.replace("<|endoftext|>", "")


@pytest.mark.parametrize(
    ("name", "added"),
    [
        (PYTHIA, None),
        (PYTHIA, AddedToken("New York")),
        (PYTHIA, AddedToken("<mask>", lstrip=True)),
        (PYTHIA, AddedToken("<mask>", rstrip=True)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("google/bert_uncased_L-2_H-128_A-2", None),
        (None, None),
    ],
)
def test_a_batch_has_the_ids_of_plain_encode(name, added, hub_model, monkeypatch):
    from transformers import ByT5Tokenizer

    monkeypatch.setattr(encoders, "MAX_REMEMBERED_WORDS", 500)
    tokenizer = AutoTokenizer.from_pretrained(hub_model(name)) if name else ByT5Tokenizer()
    if added:
        tokenizer.add_tokens([added])
    generator = random.Random(0)
    texts = ["in New York", *("".join(generator.choices(FRAGMENTS, k=generator.randrange(30))) for _ in range(3000))]
    expected = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    tokenizer(["a", "b c"], truncation=True, max_length=4)  # as a tokenizer may have been saved
    encode = encoders.for_tokenizer(tokenizer)
    encoded = [ids for start in range(0, len(texts), 100) for ids in encode(texts[start : start + 100])]
    assert [numpy.frombuffer(ids, encoders.ID_TYPE).tolist() for ids in encoded] == expected


def test_without_copies_the_split_and_the_key_are_the_plain_ones(tmp_path, load, hub_model, monkeypatch):
    name = hub_model(PYTHIA)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [text for document in DOCUMENTS for text in (document, "")]  # empty rows are no copies
    expected = [token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_token_id)]
    cut = len(expected) - round(len(expected) * 0.05)
    for cores in (1, 3):
        monkeypatch.setattr(chunks, "usable_cores", lambda cores=cores: cores)
        (tmp_path / str(cores)).mkdir()
        corpus, warnings = load(tmp_path / str(cores), train=write_rows(tmp_path / "a.jsonl", texts), tokenizer=name)
        assert (corpus.train.stretches[0].tolist(), corpus.validation.stretches[0].tolist()) == (
            expected[:cut],
            expected[cut:],
        )
        assert warnings == []


def test_checkpoints_know_a_corpus_by_the_key_that_they_always_did(tmp_path, load):
    path = write_rows(tmp_path / "a.jsonl", DOCUMENTS)
    planned = orchestrator.plan({**samples.gpt(tmp_path), "name": "a"}, [f"data.train={path}"]).details.listed[0]
    identities = [[planned.inputs["data.train"].identity, ".jsonl"], [None, "validation"]]
    assert load(train=path)[0].key == f"gpt-{digest([1, identities, 'char', 'text'], 32)}"


@pytest.mark.parametrize("name", ["char", PYTHIA])
def test_given_rows_that_occur_in_training_are_not_scored(tmp_path, load, hub_model, name):
    keys = {"train": write_rows(tmp_path / "train.jsonl", DOCUMENTS[:80])}
    keys["tokenizer"] = name if name == "char" else hub_model(name)
    validation = write_rows(tmp_path / "a.jsonl", [*DOCUMENTS[75:90], DOCUMENTS[0]])
    corpus, [warning] = load(validation=validation, **keys)
    assert text_of(corpus, corpus.validation) == "".join(DOCUMENTS[80:90])
    assert warning.startswith(f"6 of 16 rows for validation, from {validation}")
    with pytest.raises(TrialError, match=r"10 of 10 rows .* none is left"):
        load(validation=write_rows(tmp_path / "b.jsonl", DOCUMENTS[10:20]), **keys)


def test_token_files_are_compared_by_their_documents(tmp_path, load, hub_model):
    name = hub_model(PYTHIA)
    tokenizer = AutoTokenizer.from_pretrained(name)
    numpy.array(tokenizer.encode("<|endoftext|>".join(DOCUMENTS[:80])), "uint16").tofile(tmp_path / "train.bin")
    numpy.save(tmp_path / "held.npy", numpy.array(tokenizer.encode("<|endoftext|>".join(DOCUMENTS[78:90])), "int64"))
    corpus, [warning] = load(train=str(tmp_path / "train.bin"), validation=str(tmp_path / "held.npy"), tokenizer=name)
    assert text_of(corpus, corpus.validation) == "".join(DOCUMENTS[80:90])
    assert warning.startswith("2 of 12 rows")


@pytest.mark.parametrize(
    ("last_rows", "scored"),
    [
        ("xyz", "x" * 10 + "y" * 20 + "z" * 20),
        ("xaz", "x" * 10 + "z" * 20),
        ("ayz", "y" * 20 + "z" * 20),
        ("xxz", "x" * 10 + "z" * 20),
        ("xzz", "x" * 10 + "z" * 40),
        ("aba", None),
    ],
)
def test_the_held_out_end_has_no_copy_in_training(tmp_path, load, last_rows, scored):
    texts = [letter * 20 for letter in "abcdefg" + last_rows]  # the cut is in the middle of the eighth
    keys = {"train": write_rows(tmp_path / "a.jsonl", texts), "validation_fraction": 0.25}
    if scored is None:
        with pytest.raises(TrialError, match=r"3 of 3 rows that are held out .* none is left"):
            load(**keys)
    else:
        corpus, warnings = load(**keys)
        assert text_of(corpus, corpus.train) == "".join(texts)[:150]
        assert text_of(corpus, corpus.validation) == scored
        assert len(warnings) == (len(scored) < 50)
    assert is_stale(**keys) == (len(scored or "") < 50)


def test_plan_refuses_one_text_for_both_splits(tmp_path):
    spec = {**samples.gpt(tmp_path), "name": "a"}
    (tmp_path / "copy.txt").write_bytes((tmp_path / "text.txt").read_bytes())
    for name in ("text.txt", "copy.txt"):
        with pytest.raises(SpecError, match="none is left to score"):
            orchestrator.plan(spec, [f"data.validation={tmp_path / name}"])
    orchestrator.plan(spec, [f"data.validation={tmp_path / 'text.txt'}", "train.eval_every=never"])


def is_stale(**keys):
    inputs = {f"data.{split}": f"the content of {keys[split]}" for split in ("train", "validation") if split in keys}
    record = SimpleNamespace(config={"data": Data(**keys).model_dump()}, inputs=inputs, reports=["one"])
    evidence = SimpleNamespace(file=lambda key: keys.get(key.removeprefix("data.")))
    return corrections.ALL[1].applies_to(record, evidence)


def test_stored_trials_are_stale_only_if_their_data_shows_copies(tmp_path, monkeypatch):
    shards = [write_rows(tmp_path / f"{start}.jsonl", [*DOCUMENTS[start : start + 40], ""]) for start in (0, 40)]
    overlapping = write_rows(tmp_path / "a.jsonl", DOCUMENTS[79:])
    assert is_stale(train=shards, validation=overlapping)
    assert not is_stale(train=shards[0], validation=overlapping)
    assert not is_stale(train=shards)
    assert is_stale(train="s3://bucket/a.bin", validation="s3://bucket/a.bin")
    assert not is_stale(path="some/corpus")
    monkeypatch.setattr(corrections, "MAX_SEARCHED", 100)
    assert not is_stale(train=shards, validation=overlapping)
