"""Raises audit events for the uses of files that Python's own events miss, so that a trial's reads are complete.

Those are libraries that open files in native code, and questions whether a file exists or how large it is.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType

# For each module: its functions and methods that are given paths to read. Some of those paths may be written instead.
READERS = {
    "cv2": ("imread",),
    "datasets.data_files": ("_get_origin_metadata",),  # with its cache filled, `load_dataset` opens no data file
    "duckdb": ("read_csv", "read_json", "read_parquet"),
    "h5py._hl.files": ("File.__init__",),
    "lightgbm.basic": ("Dataset.__init__",),
    "pandas.io.parquet": ("_get_path_or_handle",),
    "polars": tuple(f"{verb}_{form}" for verb in ("read", "scan") for form in ("csv", "parquet", "ipc", "ndjson")),
    "pyarrow": ("memory_map",),
    "pyarrow.csv": ("read_csv", "open_csv"),
    "pyarrow.dataset": ("dataset",),
    "pyarrow.feather": ("read_table",),
    "pyarrow.json": ("read_json",),
    "pyarrow.parquet.core": ("ParquetFile.__init__", "ParquetDataset.__init__"),
    "safetensors": ("safe_open",),
    "safetensors.numpy": ("load_file",),
    "safetensors.torch": ("load_file",),
    "soundfile": ("SoundFile.__init__",),
    "tokenizers": ("Tokenizer.from_file",),
    "torch": ("from_file",),
    "torch.jit": ("load",),
    "torchvision.io.image": ("read_file",),
    "transformers.modeling_utils": ("safe_open",),  # a worker may have imported it before its taps are set
    "xgboost.core": ("DMatrix.__init__",),
}
# For each module: those that are given a path to write.
WRITERS = {
    "catboost.core": ("CatBoost.save_model",),
    "cv2": ("imwrite",),
    "lightgbm.basic": ("Booster.save_model",),
    "pyarrow.parquet.core": ("ParquetWriter.__init__",),
    "safetensors.numpy": ("save_file",),
    "safetensors.torch": ("save_file",),
    "torch": ("save",),
    "xgboost.core": ("Booster.save_model",),
}
# For each module: those that tell whether a path exists.
PROBES = {
    "posixpath": ("exists", "isfile", "isdir"),
    "pathlib": ("Path.exists", "Path.is_file", "Path.is_dir"),
}
# For each module: those that tell a file's size or time.
MEASURES = {
    "posixpath": ("getsize", "getmtime"),
    "pathlib": ("Path.stat",),
}
# For each module: those that are given SQL, which may name files in quotes.
QUERIES = {
    "duckdb": tuple(f"{owner}{name}" for owner in ("", "DuckDBPyConnection.") for name in ("sql", "query", "execute")),
}
TAPPED_MODULES = (*READERS, *WRITERS, *PROBES, *MEASURES, *QUERIES)
WRITE_MODES = frozenset(("w", "wb", "w+", "w-", "x"))
PATH_KEYWORDS = (
    "source",
    "path",
    "path_or_paths",
    "filename",
    "file",
    "f",
    "name",
    "data",
    "where",
    "input_file",
    "fname",
)


def tap_files(module: ModuleType) -> None:
    """Wrap those functions of a module that the tables above list, and that this version of it has."""
    tables = (
        (READERS, _announcing_use),
        (WRITERS, _announcing_writes),
        (PROBES, _announcing_probe),
        (MEASURES, _announcing_measure),
        (QUERIES, _announcing_query),
    )
    for table, wrap in tables:
        for dotted_name in table.get(module.__name__, ()):
            class_name, _, name = dotted_name.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            if owner and hasattr(owner, name):
                wrapper = wrap(getattr(owner, name))
                wrapper.__module__ = module.__name__  # pickle looks a function up by these two, and must find it
                wrapper.__qualname__ = dotted_name
                is_static = isinstance(vars(owner).get(name), staticmethod)
                setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def _paths_among(args: tuple[object, ...], kwargs: dict[str, object]) -> Iterator[str]:
    """Yield the paths among a call's first two arguments, also those in a list, and among its keywords."""
    for value in (*args[:2], *(kwargs.get(keyword) for keyword in PATH_KEYWORDS)):
        is_list_of_paths = isinstance(value, list) and value and isinstance(value[0], (str, os.PathLike))
        for item in value if is_list_of_paths else [value]:  # type: ignore[attr-defined]
            if isinstance(item, (str, os.PathLike)):
                yield os.fsdecode(item)


def _announcing_use(original: Callable[..., object], always_writes: bool = False) -> Callable[..., object]:
    @functools.wraps(original, updated=())
    def announcing(*args: object, **kwargs: object) -> object:
        modes = [mode for mode in (*args[1:3], kwargs.get("mode")) if isinstance(mode, str)]
        event = "sweep.write" if always_writes or WRITE_MODES.intersection(modes) else "sweep.read"
        for path in _paths_among(args, kwargs):
            sys.audit(event, path.partition("?format=")[0])  # XGBoost takes a file's format in this way
        return original(*args, **kwargs)

    return announcing


def _announcing_writes(original: Callable[..., object]) -> Callable[..., object]:
    return _announcing_use(original, always_writes=True)


def _announcing_query(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original, updated=())
    def announcing(*args: object, **kwargs: object) -> object:
        for query in _paths_among(args, {}):
            for quoted in query.split("'")[1::2]:
                sys.audit("sweep.read", quoted)
        return original(*args, **kwargs)

    return announcing


def _announcing_probe(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def announcing(*args: object, **kwargs: object) -> object:
        exists = original(*args, **kwargs)
        if args:
            sys.audit("sweep.probe", args[0], exists)
        return exists

    return announcing


def _announcing_measure(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def announcing(*args: object, **kwargs: object) -> object:
        if args:
            sys.audit("sweep.measure", args[0])
        return original(*args, **kwargs)

    return announcing
