import json
import lzma
import tarfile
import zipfile

import pandas
import pyarrow
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.data import cells, json_rows, tables
from orchestrator.data.faults import Faults, Invalid, Place, TableError

ROWS = [{"text": 'café, "x" ] }', "label": "a"}, {"text": "two\nlines", "label": "b"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
FRAME = pandas.DataFrame(ROWS)


def read(*paths, names=("text", "label"), faults=None):
    return [row for _, row in tables.Files(list(map(str, paths))).rows(names, faults=faults)]


def packed(codec, data=LINES):
    def write(path):
        with pyarrow.CompressedOutputStream(str(path), codec) as file:
            file.write(data)

    return write


def archive(files):
    def write(path):
        if path.suffix == ".zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as made:
                for name, data in files.items():
                    made.writestr(name, data)
            return
        with tarfile.open(path, "w:gz") as made:
            for name, data in files.items():
                (member := path.with_name("member")).write_bytes(data)
                made.add(member, name)

    return write


HALVES = {"./set/1.jsonl": LINES.splitlines()[1], "./set/0.jsonl": LINES.splitlines()[0], "set/README.md": b"#"}
WRITERS = {
    **{f"a.jsonl.{x}": packed(y) for x, y in (("zst", "zstd"), ("bz2", "bz2"), ("lz4", "lz4"), ("br", "brotli"))},
    "a.jsonl.xz": lambda path: path.write_bytes(lzma.compress(LINES)),
    "a.csv.zip": lambda path: FRAME.to_csv(path, index=False),
    "a.csv.tar.gz": lambda path: FRAME.to_csv(path, index=False),
    "mail.json": lambda path: path.write_text(json.dumps({"data": [row | {"from": "me"} for row in ROWS]})),
    "spellings.jsonl": lambda path: path.write_bytes(LINES.replace(b'"text"', b'"Text"', 1)),
    "parquet.zip": archive({"a.parquet": FRAME.to_parquet(), "__MACOSX/._a.parquet": b"x"}),
    "a.tar.gz": archive(HALVES),
    "a.parquet.gzip": lambda path: FRAME.to_parquet(path, compression="gzip"),
    "a.parquet.gz": packed("gzip", FRAME.to_parquet()),
    "a.feather": FRAME.to_feather,
    "a.orc": lambda path: pyarrow.orc.write_table(pyarrow.Table.from_pylist(ROWS), path),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "lines.json": lambda path: path.write_bytes(LINES),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS}, indent=1)),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "indented.jsonl": lambda path: path.write_text("\n".join(json.dumps(row, indent=2) for row in ROWS)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_containers(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == ROWS
    assert not tables.missing_columns(str(tmp_path / name), ["text"])


@pytest.mark.parametrize(
    ("name", "write", "said"),
    [
        ("a.jsonl.zst", lambda path: path.write_bytes(LINES), "cannot be read"),
        ("a.jsonl.xz", lambda path: path.write_bytes(lzma.compress(LINES)[:-20]), "cannot be read"),
        ("a.zip", archive({"train.jsonl": LINES, "test.jsonl": LINES}), "several splits"),
        ("a.json", lambda path: path.write_text(json.dumps({"train": ROWS, "test": ROWS})), "several lists of rows"),
        ("a.json", lambda path: path.write_text(json.dumps(ROWS, indent=1)[:-1]), r"a.json:10: not valid JSON"),
    ],
)
def test_broken_and_ambiguous_ones(tmp_path, name, write, said):
    write(tmp_path / name)
    with pytest.raises(TableError, match=said):
        read(tmp_path / name)


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda x: st.lists(x, max_size=3))


@given(st.lists(st.fixed_dictionaries({"a": VALUES}), max_size=6), st.integers(2, 40), st.sampled_from([None, 1]))
def test_an_array_reads_alike_wherever_its_blocks_end(tmp_path_factory, rows, block, indent):
    (path := tmp_path_factory.getbasetemp() / "array.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "BLOCK", block)
        assert list(json_rows.rows(str(path), pytest.fail)) == list(enumerate(rows, start=1))


def test_a_key_counts_however_late_it_first_appears(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 5000 + '{"a": 2, "late": 3}\n')
    assert list(tables.rows(str(path), ["a"], ["late"]))[-1] == (5001, {"a": 2, "late": 3})


def test_nested_cells_come_back_as_they_were_written(tmp_path):
    import datasets

    rows = [{"m": [{"a": 1}, {"b": {"x": "y"}}], "j": [{"k": "text"}, {"k": [1]}]}]
    features = datasets.Dataset.from_list([{"m": rows[0]["m"]}]).features | {"j": datasets.List(datasets.Json())}
    made = datasets.Dataset.from_list(rows, datasets.Features(features))
    made.to_parquet(tmp_path / "a.parquet")
    made.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow"), names=["m", "j"]) == rows * 2


def test_lines_that_cannot_be_parsed_are_collected(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": \n' + LINES + b"7\n")
    (tmp_path / "b.csv").write_text("text,label\na,b,c\n")
    assert read(tmp_path / "a.jsonl", tmp_path / "b.csv", faults=(faults := Faults(skip=True))) == ROWS
    assert [text.partition(": ")[0][-9:] for text in faults.settle()] == ["a.jsonl:1", "a.jsonl:4", "0/b.csv:2"]


@pytest.mark.parametrize("value", ["0", "0.0", "false", '""', "[]", "null", "7"])
@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize(("name", "frame", "separator"), [("a.jsonl", "{}", "\n"), ("a.json", "[{}]", ",")])
def test_a_row_that_is_no_object_is_refused_or_counted(tmp_path, value, number, name, frame, separator):
    items = [json.dumps(row) for row in ROWS]
    items.insert(number - 1, value)
    (tmp_path / name).write_text(frame.format(separator.join(items)))
    with pytest.raises(TableError, match=f"{name}:{number}: each row must be a JSON object"):
        read(tmp_path / name)
    faults = Faults(skip=True)
    assert read(tmp_path / name, faults=faults) == ROWS
    assert faults.skipped == 1


def test_a_kind_of_fault_is_told_once_and_names_the_key():
    faults = Faults()
    for line in range(1, 1001):
        faults.invalid(Place("f", line), "this row is bad")
    with pytest.raises(
        TableError, match=r"^f:1: this row is bad. Likewise at 2, .*, 10 and 990 more. Set data.skip_inv"
    ):
        faults.settle()


@given(st.recursive(st.text() | st.integers() | st.none(), lambda x: st.lists(x) | st.dictionaries(st.text(), x)))
def test_a_list_that_python_printed_is_read_back(value):
    assert cells.structure(repr([value])) == cells.structure(json.dumps([value])) == [value]


def test_what_numpy_printed_is_read_back(tmp_path):
    rows = [{"m": [{"role": "a b", "calls": [{"n": 1}, {"n": -2}]}, {"role": "it's", "calls": []}], "l": ["x", "y"]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    [row] = read(tmp_path / "a.csv", names=["m", "l"])
    assert {name: cells.structure(cell) for name, cell in row.items()} == rows[0]
    assert cells.structure("[array(['a'], dtype=object)\n array(['b'], dtype=object)]") == [["a"], ["b"]]
    assert cells.structure("[1 2 3]") == [1, 2, 3] and cells.structure("[1 ... 3]") == "[1 ... 3]"


def test_only_single_values_are_text():
    said = []
    assert [cells.text_of(x, "c", said.append) for x in ("a", None, b"b", 4)] == ["a", "", "b", "4"]
    assert said == ["this row's c is a number, not text. It is read as it is spelled"]
    for cell, kind in ((["a"], "a list of texts"), ({"a": 1}, "a mapping with the keys a"), ("\ud800", "not valid")):
        with pytest.raises(Invalid, match=kind):
            cells.text_of(cell, "c", said.append)


def test_an_empty_shard_is_no_fault(tmp_path):
    FRAME.to_csv(tmp_path / "0.csv", index=False)
    (tmp_path / "1.csv").touch()
    assert read(*(paths := sorted(map(str, tmp_path.iterdir())))) == ROWS and not tables.missing_columns(
        paths, ["text"]
    )


def test_a_missing_column_is_named_in_a_file_whose_first_accent_comes_late(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"a": "x"}\n' * 300_000 + '{"b": "caf\u00e9 x"}\n'.encode("cp1252"))
    assert [error.column for error in tables.missing_columns(str(path), ["b", "c"])] == ["c"]
