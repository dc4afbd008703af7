"""Parquet, Arrow and ORC, through pyarrow."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from orchestrator.data.faults import TableError
from orchestrator.data.streams import on_disk, suffix

KINDS = {".parquet": "Parquet", ".pq": "Parquet", ".parq": "Parquet", ".orc": "ORC"}
KINDS |= dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "Arrow")
SUFFIXES = tuple(KINDS)
BATCH = 256  # rows
Batches = Callable[[Sequence[str]], Iterator[Any]]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[Any, Batches]]:
    """The schema, and a way to read some columns."""
    import pyarrow

    kind = KINDS[suffix(path)]
    try:
        with on_disk(path, (b"PAR1", b"ORC", b"ARROW1")) as plain, pyarrow.OSFile(plain) as file:
            yield {"Parquet": _parquet, "ORC": _orc, "Arrow": _arrow}[kind](file)
    except (OSError, pyarrow.ArrowException) as error:
        raise TableError(f"{path} is not {'a' if kind == 'Parquet' else 'an'} {kind} file: {error}") from None


def _parquet(file: Any) -> tuple[Any, Batches]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # else a whole row group is held
    return table.schema_arrow, lambda names: table.iter_batches(BATCH, columns=list(names), use_threads=False)


def _orc(file: Any) -> tuple[Any, Batches]:
    import pyarrow.orc

    table = pyarrow.orc.ORCFile(file)
    return table.schema, lambda names: (table.read_stripe(at, list(names)) for at in range(table.nstripes))


def _arrow(file: Any) -> tuple[Any, Batches]:
    """`datasets` saves streams, and Feather is the file format."""
    import pyarrow.ipc

    if file.read_at(6, 0) == b"ARROW1":
        table = pyarrow.ipc.open_file(file)
        return table.schema, lambda names: (table.get_batch(x).select(names) for x in range(table.num_record_batches))
    file.seek(0)
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema, lambda names: (batch.select(names) for batch in stream)


def columns(path: str) -> list[str]:
    with _opened(path) as (schema, _):
        return list(schema.names)


def rows(path: str, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    with _opened(path) as (_, batches):
        yield from enumerate((row for batch in batches(names) for row in rows_of(batch)), start=1)


def rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    """Of a table or a record batch."""
    nested = [field for field in batch.schema if field.type.num_fields or _is_json(field.type)]
    for start in range(0, batch.num_rows, BATCH):
        for row in batch.slice(start, BATCH).to_pylist():
            yield row | {field.name: _as_written(row[field.name], field.type) for field in nested}


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_written(value: Any, kind: Any) -> Any:
    """A column gives each of its mappings the keys of all the others, as nulls. A template would print those."""
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if isinstance(value, dict) and kind.num_fields:
        return {name: _as_written(x, kind.field(name).type) for name, x in value.items() if x is not None}
    if hasattr(kind, "item_type"):
        return {name: _as_written(x, kind.item_type) for name, x in value}
    return [_as_written(x, kind.value_type) for x in value] if isinstance(value, list) and kind.num_fields else value


def classes(path: str, column: str) -> list[str]:
    with _opened(path) as (schema, _):
        return declared(schema, column)


def declared(schema: Any, column: str) -> list[str]:
    """The class names that `datasets` keeps for a column of indices, or of lists of them."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    feature = features.get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return list(feature.get("names", [])) if feature.get("_type") == "ClassLabel" else []
