"""Says what a trial's exception means, for the user and for the sweep."""

import errno
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Collection
from pathlib import Path

from orchestrator.core.errors import (
    Diverged,
    InputChanged,
    LostCheckpoint,
    MicroBatchTooLarge,
    NoObjective,
    StoreError,
    TrialError,
    UnusableParam,
)
from orchestrator.core.messages import Failed
from orchestrator.training.devices import is_out_of_memory

MAX_ERROR_LENGTH = 20_000  # characters. The end of a longer text is kept
MIN_FREE_BYTES = 2**16  # a disk with less counts as full
PACKAGE_FOLDER = str(Path(__file__).parents[1])
# The frames of these folders are left off a traceback's top.
HIDDEN_FRAMES = tuple(f"{PACKAGE_FOLDER}/{name}" for name in ("worker", "recipes/function", "recipes/evaluation"))

# After an error with one of these in its text, the process cannot use its device any more.
STICKY_ERROR_SIGNS = (
    *("CUDA error", "CUDA driver error", "HIP error", "Triton Error ["),
    *("CUBLAS_STATUS", "CUDNN_STATUS", "NCCL", "NRT"),
)
NO_SPACE_SIGNS = ("No space left", "enough free space", "Bus error", "SIGBUS")
SHARED_MEMORY_SIGNS = re.compile(
    r"/dev/shm|</torch_|shared memory ?\(shm\)|out of shared memory|[/_]synchronize\.py|shared_memory\.py"
)
ONLY_ONCE_SIGNS = re.compile(
    r"already|twice|duplicate|only be \w+ once|more than once|_reset_state|after parallel work", re.IGNORECASE
)

OUT_OF_MEMORY_ADVICE = "Out of memory. Lower the micro batch or the model's size, or ask for more in `resources`."
SHARED_MEMORY_ADVICE = (
    "Shared memory, /dev/shm, is full. Give the container more (--shm-size, or an emptyDir with medium: Memory), "
    "or use fewer DataLoader workers or trials at once."
)


class UsedWorker(TrialError):
    """Earlier trials have changed this process in a way that cannot be undone, so a new worker must take over."""


def explain(error: BaseException, store: Path, saving: bool = False) -> Failed:
    """Return the message for the driver about a trial's exception: a text with advice, and what to do about it.

    `store` is the folder that the trial's files are written to, and `saving` says that it was writing a checkpoint.
    """
    if isinstance(error, InputChanged):
        return Failed(str(error), halts=not error.undone, void=error.undone)
    if isinstance(error, LostCheckpoint):
        return Failed(str(error), lost_checkpoint=True)
    if isinstance(error, UsedWorker):
        return Failed(str(error), leftover=True, group_broken=True)
    if isinstance(error, MicroBatchTooLarge):
        return Failed(str(error), group_broken=True, smaller_micro_batch=error.examples)
    if _store_ran_out_of_space(error, store, saving):
        return Failed(f"The disk is full at {store}. Free some space, and run the same command again.", halts=True)

    text = str(error) if isinstance(error, TrialError | StoreError) else traceback_text(error)
    space_advice = _space_advice(error, text)
    if space_advice:
        text += f"\n{space_advice}"
    out_of_memory = is_out_of_memory(error)
    if out_of_memory:
        text += f"\n{OUT_OF_MEMORY_ADVICE}"
    return Failed(
        text[-MAX_ERROR_LENGTH:],
        halts=isinstance(error, StoreError | UnusableParam),
        diverged=isinstance(error, Diverged),
        group_broken=out_of_memory or any(sign in str(error) for sign in STICKY_ERROR_SIGNS),
        unscored=isinstance(error, NoObjective),
    )


def _store_ran_out_of_space(error: BaseException, store: Path, saving: bool) -> bool:
    """Tell whether the error comes from a full disk under the store, which every other trial would meet too."""
    if _is_no_space_error(error):
        file = _file_named_by(error)
        if file:
            return Path(file).is_relative_to(store)
        if saving:
            return True
    return _is_full(store)  # torch.save, for one, does not say why it failed


def _space_advice(error: BaseException, text: str) -> str | None:
    """Return advice that names the full place outside the store, or None if the error suggests no such place.

    `text` is the error's message or traceback.
    """
    if not _is_no_space_error(error) and not any(sign in text for sign in NO_SPACE_SIGNS):
        return None
    file = _file_named_by(error)
    if SHARED_MEMORY_SIGNS.search(text) or (not file and _is_full("/dev/shm")):
        return SHARED_MEMORY_ADVICE
    place = file or _full_working_folder()
    return f"The disk is full at {place}, which is not in the store." if place else None


def _is_no_space_error(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _file_named_by(error: BaseException) -> str | None:
    name = getattr(error, "filename", None)
    return os.path.abspath(name) if isinstance(name, str) else None


def _full_working_folder() -> str | None:
    """Return the temporary folder or else the current one, if its disk is full."""
    return next((folder for folder in (tempfile.gettempdir(), os.getcwd()) if _is_full(folder)), None)


def _is_full(folder: str | Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < MIN_FREE_BYTES
    except OSError:
        return False


def may_be_leftover(error: BaseException, unloaded_files: Collection[str]) -> bool:
    """Tell whether an error may come from doing again what works only once in a process.

    Either its text says so, or it was raised while one of the `unloaded_files` was imported anew. Those are the user's
    modules that an earlier trial imported and the worker then removed from `sys.modules`.
    """
    if not isinstance(error, Exception):
        return False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename in unloaded_files:
            return True
    return ONLY_ONCE_SIGNS.search(str(error)) is not None


def traceback_text(error: BaseException) -> str:
    """Return the error's traceback, without the worker's own frames at its top."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(HIDDEN_FRAMES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
