"""Says, for each type of object, what its state consists of.

An object's parts are the objects that it refers to, and plain values that stand for whatever else it holds, such as a
checksum or a position. It is unchanged as long as its parts are the same and are themselves unchanged.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import io
import pickle
import random
import types
from collections.abc import Callable
from typing import Any

import xxhash

from orchestrator.worker.fingerprints import arrays
from orchestrator.worker.fingerprints.arrays import attributes_of

PartsReader = Callable[[Any], list[object]]  # takes an object of the type that it was chosen for


class Kind(enum.Enum):
    """The types that need no PartsReader."""

    VALUE = enum.auto()  # cannot change, and an equal one may take its place
    OPAQUE = enum.auto()  # is not looked into, and must stay the same object
    PLAIN = enum.auto()  # its parts are what the garbage collector sees, and a dict's keys


# Classes are named by their top-level package and their own name, so that no library has to be imported for them.
VALUE_CLASSES = {
    *(f"builtins.{name}" for name in ("NoneType", "bool", "int", "float", "complex", "str", "bytes", "range")),
    *("datetime.date", "datetime.time", "datetime.timedelta", "decimal.Decimal", "pathlib.PurePath", "re.Pattern"),
    *("numpy.number", "numpy.bool", "numpy.dtype", "torch.device", "torch.dtype"),
}
OPAQUE_CLASSES = {
    *("builtins.code", "builtins.frame", "builtins.traceback", "builtins.PyCapsule"),
    "_abc._abc_data",  # the answers that `isinstance` has given
    *("concurrent.Executor", "multiprocessing.Pool", "multiprocessing.BaseContext", "threading.Thread"),
    "pandas.ExtensionDtype",
}
OPAQUE_PACKAGES = {
    *("logging", "orchestrator"),  # the worker resets these itself
    *("typing", "pyarrow", "pydantic_core", "jaxlib"),  # their objects cannot be changed
    *("numba", "triton"),  # their objects only gather compiled code
}
OPAQUE_MODULE_PREFIXES = ("torch._dynamo", "torch._inductor", "torch.distributed.distributed_c10d")
# The garbage collector sees all that the native types of these modules hold.
TRANSPARENT_MODULES = ("builtins", "collections", "functools", "operator", "types")

# These attributes only remember what can be worked out again, and merely reading the object sets them.
LAZY_ATTRIBUTES = {
    "omegaconf": {"_flags_cache"},
    "pandas": {"_cache"},
    "scipy": {"_has_sorted_indices", "_has_canonical_format"},
    "transformers": {"deprecation_warnings"},
}
LAZY_CLASS_ATTRIBUTES = {"__slotnames__", "__annotations__", "__annotations_cache__"}
MODULE_BOOKKEEPING = (
    *("__builtins__", "__spec__", "__loader__", "__path__", "__warningregistry__", "__annotations__"),
    *("__compiled_fn", "__resume_at", "__builtins_dict__", "__import_", "___unnamed_scope"),  # by torch.compile
)


def classify(cls: type) -> Kind | PartsReader:
    """Return how the state of this type's objects is found. Modules, classes and functions are not asked about."""
    names = [f"{_package_of(base)}.{base.__name__}" for base in cls.__mro__]
    packages = {_package_of(base) for base in cls.__mro__}
    if names[0] in VALUE_CLASSES or (VALUE_CLASSES.intersection(names) and not cls.__dictoffset__):
        return Kind.VALUE
    for name in names:
        if name in READERS:
            return READERS[name]
    is_compiler_state = str(cls.__module__).startswith(OPAQUE_MODULE_PREFIXES) and "torch.Module" not in names
    if _package_of(cls) in OPAQUE_PACKAGES or OPAQUE_CLASSES.intersection(names) or is_compiler_state:
        return Kind.OPAQUE
    if isinstance(getattr(cls, "__next__", None), types.WrapperDescriptorType):
        return _native_iterator_parts
    if _pickles_itself_natively(cls):
        return _pickled_parts
    lazy_names = {name for package in packages for name in LAZY_ATTRIBUTES.get(package, ())}
    if lazy_names and cls.__dictoffset__ and not issubclass(cls, dict):
        return functools.partial(_parts_without, lazy_names)
    return Kind.PLAIN


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _pickles_itself_natively(cls: type) -> bool:
    """Tell whether compiled code gives this type's state to `pickle`, which suggests state that Python cannot see."""
    for base in cls.__mro__:
        if base.__module__ in TRANSPARENT_MODULES:
            continue
        for name in ("__reduce__", "__getstate__"):
            method = vars(base).get(name)
            if method is not None and not isinstance(method, types.FunctionType):
                return True
    return False


def _items(mapping: dict[str, object], left_out: set[str]) -> list[object]:
    """Return the keys and the values of a mapping in one list, without some of its keys."""
    return [part for item in list(mapping.items()) if item[0] not in left_out for part in item]


def _parts_without(lazy_names: set[str], value: object) -> list[object]:
    attributes = attributes_of(value) or {}
    attribute_ids = {id(attributes), *map(id, attributes.values())}
    slots = [part for part in gc.get_referents(value) if id(part) not in attribute_ids]
    return slots + _items(attributes, lazy_names)


def namespace_parts(namespace: dict[str, object]) -> list[object]:
    """Return the names and the values of a module's globals.

    A package's submodules are left out, since importing one adds it there.
    """
    submodule_prefix = f"{namespace.get('__name__')}."
    parts: list[object] = []
    for name, value in list(namespace.items()):
        is_submodule = type(value) is types.ModuleType and value.__name__ == f"{submodule_prefix}{name}"
        if not is_submodule and not str(name).startswith(MODULE_BOOKKEEPING):
            parts += [name, value]
    return parts


def class_parts(cls: type) -> list[object]:
    """Return a class's bases and attributes."""
    attributes = dict(vars(cls))
    step = attributes.get("step")
    if type(step) is types.FunctionType and "hooked" in vars(step):  # torch wraps it when the first optimizer is made
        attributes["step"] = vars(step).get("__wrapped__")
    return [type(cls), *cls.__bases__, *_items(attributes, LAZY_CLASS_ATTRIBUTES)]


def function_parts(function: types.FunctionType) -> list[object]:
    """Return a function's code, defaults, attributes, closure and globals."""
    attributes = function.__dict__
    if function.__code__.co_qualname.startswith("singledispatch."):  # its closure holds a cache
        return [attributes.get("registry")]
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, *defaults, attributes, function.__closure__, function.__globals__]


def _generator_parts(generator: "types.GeneratorType[object, object, object]") -> list[object]:
    frame = generator.gi_frame
    return [frame.f_lasti if frame else None, *gc.get_referents(generator)]


def _native_iterator_parts(iterator: object) -> list[object]:
    """Return what an iterator refers to, and the bytes of its C structure, which hold its position."""
    attributes_of(iterator)  # this may create the dict, whose address is among those bytes
    header_size = object.__basicsize__
    fields = ctypes.string_at(id(iterator) + header_size, type(iterator).__basicsize__ - header_size)
    return [fields, *gc.get_referents(iterator)]


def _pickled_parts(value: object) -> list[object]:
    """Return the checksum of an object's pickle, or what it refers to if it cannot be pickled."""
    attributes = attributes_of(value)
    checksum = xxhash.xxh3_64()
    pickler = pickle.Pickler(types.SimpleNamespace(write=checksum.update), protocol=5)
    try:
        pickler.dump(value)
    except Exception:
        return gc.get_referents(value)
    return [attributes, checksum.intdigest()]


def _buffer_parts(buffer: bytearray) -> list[object]:
    with contextlib.suppress(ValueError), memoryview(buffer) as view:  # a closed one has no content
        if view.readonly:
            return [view.nbytes]
        return [view.nbytes, xxhash.xxh3_64_intdigest(view if view.c_contiguous else bytes(view))]
    return []


def _file_parts(file: io.IOBase) -> list[object]:
    """Return how far a file has been read. What is written to a file on the disk is an output, and no state."""
    try:
        if isinstance(file, io.StringIO | io.BytesIO):
            return [file.tell(), file.getvalue()]
        return [file.tell() if file.readable() and file.seekable() else file.closed]
    except (OSError, ValueError) as error:  # it is closed, or a loop is going through its lines
        return [str(error)]


def _random_parts(generator: random.Random) -> list[object]:
    is_from_the_system = isinstance(generator, random.SystemRandom)
    return [attributes_of(generator), None if is_from_the_system else hash(random.Random.getstate(generator))]


def _tokenizer_summary(tokenizer: Any) -> str:
    """Describe a `tokenizers.Tokenizer` apart from its padding and truncation. Its whole pickle would take too long."""
    steps = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor, tokenizer.decoder)
    vocabulary = (tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.get_added_tokens_decoder())
    return repr((steps, vocabulary, getattr(tokenizer.model, "dropout", None)))


def _transformers_tokenizer_parts(tokenizer: object) -> list[object]:
    """Return the parts of a tokenizer of transformers, which sets its backend's padding and truncation at each call."""
    attributes = attributes_of(tokenizer) or {}
    backend = attributes.get("_tokenizer")
    parts = _items(attributes, {"_tokenizer", "cache", *LAZY_ATTRIBUTES["transformers"]})
    return [*parts, _tokenizer_summary(backend) if _package_of(type(backend)) == "tokenizers" else backend]


def _script_module_parts(module: Any) -> list[object]:
    """Return the parts of a TorchScript module, whose tensors and mode are kept in C++."""
    return [*module.parameters(), *module.buffers(), *(inner.training for inner in module.modules())]


READERS: dict[str, PartsReader] = {
    "builtins.generator": _generator_parts,
    "builtins.bytearray": _buffer_parts,
    "builtins.memoryview": _buffer_parts,
    "array.array": _buffer_parts,
    "mmap.mmap": lambda mapped: [None if mapped.closed else mapped.tell(), *_buffer_parts(mapped)],
    "_ctypes._CData": _buffer_parts,
    "_io._IOBase": _file_parts,
    "_hashlib.HASH": lambda digest: [digest.digest()],
    "_thread._local": lambda local: [local.__dict__],
    "_contextvars.ContextVar": lambda variable: [variable.get(None)],
    "_queue.SimpleQueue": lambda queue: [queue.qsize()],
    "sqlite3.Connection": lambda connection: [connection.total_changes],
    "random.Random": _random_parts,
    "numpy.ndarray": arrays.array_parts,
    "torch.Tensor": arrays.tensor_parts,
    "torch.UntypedStorage": arrays.storage_parts,
    "torch.Generator": lambda generator: [generator.get_state().numpy().tobytes()],
    "torch.ScriptModule": _script_module_parts,
    "pandas.NDFrame": arrays.frame_parts,
    "pandas.Index": arrays.index_parts,
    "pandas.NDArrayBacked": lambda array: [array._ndarray, array.dtype],
    "tokenizers.Tokenizer": lambda backend: [_tokenizer_summary(backend), repr((backend.padding, backend.truncation))],
    "transformers.PreTrainedTokenizerBase": _transformers_tokenizer_parts,
}
