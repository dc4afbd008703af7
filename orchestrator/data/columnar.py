"""Reads Parquet, Arrow and ORC files through pyarrow."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.data.faults import TableError
from orchestrator.data.streams import on_disk, suffix

if TYPE_CHECKING:
    import pyarrow

FORMAT_BY_SUFFIX = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".parq": "Parquet",
    ".orc": "ORC",
    ".arrow": "Arrow",
    ".arrows": "Arrow",
    ".feather": "Arrow",
    ".ipc": "Arrow",
}
SUFFIXES = tuple(FORMAT_BY_SUFFIX)
BATCH = 256  # rows
PARQUET_BUFFER_BYTES = 1 << 20
ARROW_FILE_MAGIC = b"ARROW1"
MAGIC_NUMBERS = (b"PAR1", b"ORC", ARROW_FILE_MAGIC)


class _Reader(NamedTuple):
    """An open file of any of the three formats."""

    schema: "pyarrow.Schema"
    read_batches: Callable[[Sequence[str]], Iterator["pyarrow.RecordBatch"]]  # takes the names of the columns


@contextlib.contextmanager
def _open(path: str) -> Iterator[_Reader]:
    """Open the file in the format that its ending names. Raises TableError if it is not in that format."""
    import pyarrow

    file_format = FORMAT_BY_SUFFIX[suffix(path)]
    open_reader = {"Parquet": _open_parquet, "ORC": _open_orc, "Arrow": _open_arrow}[file_format]
    try:
        with on_disk(path, MAGIC_NUMBERS) as plain_path, pyarrow.OSFile(plain_path) as file:
            yield open_reader(file)
    except (OSError, pyarrow.ArrowException) as error:
        article = "a" if file_format == "Parquet" else "an"
        raise TableError(f"{path} is not {article} {file_format} file: {error}") from None


def _open_parquet(file: "pyarrow.NativeFile") -> _Reader:
    import pyarrow.parquet

    # With the default buffering, a whole row group is held in memory.
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
    return _Reader(
        schema=parquet.schema_arrow,
        read_batches=lambda names: parquet.iter_batches(BATCH, columns=list(names), use_threads=False),
    )


def _open_orc(file: "pyarrow.NativeFile") -> _Reader:
    import pyarrow.orc

    orc = pyarrow.orc.ORCFile(file)
    return _Reader(
        schema=orc.schema,
        read_batches=lambda names: (orc.read_stripe(stripe, list(names)) for stripe in range(orc.nstripes)),
    )


def _open_arrow(file: "pyarrow.NativeFile") -> _Reader:
    """Open either of Arrow's two formats: the file format, which Feather is, or the stream that `datasets` saves."""
    import pyarrow.ipc

    if file.read_at(len(ARROW_FILE_MAGIC), 0) == ARROW_FILE_MAGIC:
        feather = pyarrow.ipc.open_file(file)
        indices = range(feather.num_record_batches)
        return _Reader(
            schema=feather.schema,
            read_batches=lambda names: (feather.get_batch(index).select(names) for index in indices),
        )
    file.seek(0)
    stream = pyarrow.ipc.open_stream(file)
    return _Reader(schema=stream.schema, read_batches=lambda names: (batch.select(names) for batch in stream))


def columns(path: str) -> list[str]:
    """Return the names of the file's columns."""
    with _open(path) as reader:
        return list(reader.schema.names)


def rows(path: str, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number, from 1, with its cells in the named columns."""
    with _open(path) as reader:
        all_rows = (row for batch in reader.read_batches(names) for row in rows_of(batch))
        yield from enumerate(all_rows, start=1)


def rows_of(batch: "pyarrow.Table | pyarrow.RecordBatch") -> Iterator[dict[str, Any]]:
    """Yield the rows of an Arrow table or record batch as plain Python values."""
    # Only a nested type, such as a struct, a list or a map, has fields of its own.
    nested_fields = [field for field in batch.schema if field.type.num_fields or _is_json(field.type)]
    for start in range(0, batch.num_rows, BATCH):
        for row in batch.slice(start, BATCH).to_pylist():
            for field in nested_fields:
                row[field.name] = _as_written(row[field.name], field.type)
            yield row


def _is_json(data_type: "pyarrow.DataType") -> bool:
    return getattr(data_type, "extension_name", None) == "arrow.json"


def _as_written(value: Any, data_type: "pyarrow.DataType") -> Any:
    """Return a nested cell as it was before Arrow stored it: JSON is parsed, maps are dicts, and null keys are gone.

    A struct column gives each of its mappings the keys of all the others, as nulls. A chat template would print those.
    """
    if value is None:
        return None
    if _is_json(data_type):
        return json.loads(value)
    if isinstance(value, dict) and data_type.num_fields:
        return {name: _as_written(item, data_type.field(name).type) for name, item in value.items() if item is not None}
    is_map = hasattr(data_type, "item_type")
    if is_map:
        return {name: _as_written(item, data_type.item_type) for name, item in value}
    if isinstance(value, list) and data_type.num_fields:
        return [_as_written(item, data_type.value_type) for item in value]
    return value


def classes(path: str, column: str) -> list[str]:
    """Return the class names that the file declares for a column, or an empty list."""
    with _open(path) as reader:
        return declared(reader.schema, column)


def declared(schema: "pyarrow.Schema", column: str) -> list[str]:
    """Return the class names that the `datasets` library has stored in a schema for a column, or an empty list.

    Such a column holds indices into those names, or lists of indices.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column, {})
    # A column of lists is described as `[feature]` or as `{"feature": feature}`.
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    if feature.get("_type") != "ClassLabel":
        return []
    return list(feature.get("names", []))
