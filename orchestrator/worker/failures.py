"""Says what a trial's exception means, for the user and for the sweep."""

import contextlib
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
)
from orchestrator.core.messages import Failed
from orchestrator.training.devices import is_out_of_memory

STICKY_ERRORS = ("CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS", "NCCL", "NRT")  # the process cannot be used again
PACKAGE = str(Path(__file__).parents[1])
OWN_FRAMES = (f"{PACKAGE}/worker", f"{PACKAGE}/recipes/function")  # left off the top of a traceback
OUT_OF_MEMORY = "Out of memory. Lower the micro batch or the model's size, or ask for more in `resources`."
SHARED_MEMORY = (
    "Shared memory, /dev/shm, is full. Give the container more (--shm-size, or an emptyDir with medium: Memory), "
    "or use fewer DataLoader workers or trials at once."
)
SHARED_MEMORY_SIGNS = re.compile(
    r"/dev/shm|</torch_|shared memory ?\(shm\)|out of shared memory|[/_]synchronize\.py|shared_memory\.py"
)
ONLY_ONCE = re.compile(r"already|twice|duplicate|only be \w+ once|more than once|_reset_state", re.IGNORECASE)
FULL = 2**16  # bytes


def explain(error: BaseException, store: Path, saving: bool = False) -> Failed:
    """`store` is where the trial's files are written. `saving` says that it was writing a checkpoint there."""
    if isinstance(error, InputChanged):
        return Failed(str(error), halts=not error.undone, void=error.undone)
    if isinstance(error, LostCheckpoint):
        return Failed(str(error), lost_checkpoint=True)
    if isinstance(error, MicroBatchTooLarge):
        return Failed(str(error), group_broken=True, smaller_micro_batch=error.examples)
    text = str(error) if isinstance(error, TrialError | StoreError) else traceback_text(error)
    no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    file = os.path.abspath(name) if isinstance(name := getattr(error, "filename", None), str) else None
    in_store = Path(file).is_relative_to(store) if file else saving
    if (no_space and in_store) or (
        _is_full(store) and not (no_space and file)
    ):  # torch.save does not say why it failed
        return Failed(f"The disk is full at {store}. Free some space, and run the same command again.", halts=True)
    if no_space or any(sign in text for sign in ("No space left", "enough free space", "Bus error", "SIGBUS")):
        if SHARED_MEMORY_SIGNS.search(text) or (not file and _is_full("/dev/shm")):
            text += f"\n{SHARED_MEMORY}"
        elif place := file or next(filter(_is_full, (tempfile.gettempdir(), os.getcwd())), None):
            text += f"\nThe disk is full at {place}, which is not in the store."
    memory = is_out_of_memory(error)
    text = f"{text}\n{OUT_OF_MEMORY}" if memory else text
    unusable = memory or any(sign in str(error) for sign in STICKY_ERRORS)
    halts, diverged = isinstance(error, StoreError), isinstance(error, Diverged)
    unscored = isinstance(error, NoObjective)
    return Failed(text[-20_000:], halts=halts, diverged=diverged, group_broken=unusable, unscored=unscored)


def may_be_leftover(error: BaseException, unloaded: Collection[str]) -> bool:
    """Whether it did something that works once in a process: it says so, or it imported a module anew."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    again = any(code.co_name == "<module>" and code.co_filename in unloaded for code in frames)
    return isinstance(error, Exception) and (again or bool(ONLY_ONCE.search(str(error))))


def traceback_text(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(OWN_FRAMES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _is_full(folder: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(folder).free < FULL
    return False
