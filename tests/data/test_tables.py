import csv
import gzip
import io
import json

import pytest

from orchestrator.data import tables
from orchestrator.data.faults import TableError

ROWS = [("café, s'il vous plaît", "a"), ("n/a", "b"), ('he said "no"; twice', "a"), ("two\nlines", "NA")]


def delimited(delimiter=",", header=("text", "label"), before="", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([header, *ROWS[:2], ["", ""], [], *ROWS[2:]])
    return before + text.getvalue()


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [(row["text"], row["label"]) for _, row in tables.rows(str(tmp_path / name), ["text", "label"])]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", delimited()),
        ("a.csv", delimited(";", before="sep=;\n").encode("utf-8-sig")),
        ("a.CSV", delimited("\t").encode("utf-16")),
        ("a.tsv", delimited("\t", quoting=csv.QUOTE_ALL).encode("cp1252")),
        ("a.csv", delimited(header=(" Text", "LABEL "), before="Survey results, 2026\n\n")),
        ("a.csv.gz", gzip.compress(delimited().encode())),
        (
            "a.jsonl",
            "\n\n".join(json.dumps({"Text": text, "label": label}) for text, label in ROWS).encode("utf-8-sig"),
        ),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1)),
    ],
    ids=range(8),
)
def test_tables_as_people_save_them(tmp_path, name, data):
    assert read(tmp_path, name, data) == ROWS


def test_unescaped_quotes_between_tabs_are_text(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\tlabel\n"Stop\ta\nnow," he said\tb\n"Yes"\tc\n') == [
        ('"Stop', "a"),
        ('now," he said', "b"),
        ('"Yes"', "c"),
    ]


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.csv", "text,label\nfine,a\nyes, please,b\n", "a.csv:3: this row has 3 cells"),
        ("a.csv", 'text,label\nfine,a\n"open,b\nmore,c\n', "a.csv:3: a quote in this row is not closed"),
        ("a.csv", "text,label,label\nx,a,b\n", "2 columns named label"),
        ("a.csv", "text,lable\nx,a\n", "Did you mean lable?"),
        ("a.csv", "text,label\né,a\n".encode() + "é,b\n".encode("cp1252"), "a.csv:3: this line is not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text"\n', "a.jsonl:2: not valid JSON"),
        ("a.xlsx", "PK", "not a known kind of table"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.csv", "", "is empty"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, data, said):
    with pytest.raises(TableError, match=said):
        read(tmp_path, name, data)


def test_real_mnli(real_data):
    glue = list(tables.rows(str(real_data / "data/mnli/glue_dev_sample.tsv"), ["sentence1", "sentence2", "gold_label"]))
    assert len(glue) == 200 and {row["gold_label"] for _, row in glue} == {"contradiction", "entailment", "neutral"}
    assert [row["hypothesis"] for _, row in tables.rows(str(real_data / "data/mnli/train.csv"), ["hypothesis"])].count(
        "n/a"
    ) == 2
