"""Prepares data in chunks: on all cores, with progress, and so that it can continue after a kill."""

import contextlib
import functools
import itertools
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from orchestrator.core.data_task import DataProgress
from orchestrator.core.errors import StoreError
from orchestrator.core.formatting import format_duration
from orchestrator.data.faults import TableError
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.protocol import LONGEST_OUTAGE, Files
from orchestrator.store.cache import unfinished_folder
from orchestrator.training.chunk_parts import Parts
from orchestrator.training.forked_pool import ForkedPool, Job, usable_cores
from orchestrator.trial.trial import Trial

PROGRESS_EVERY = 2.0  # seconds
BUSY_SHARE = 0.1  # of a core, above which a process is taken to be at work
PROGRESS_FILE = "progress"
CHUNKS_IN_FLIGHT_PER_CORE = 3  # so that one slow chunk does not hold up the other cores

Chunk = TypeVar("Chunk", bound=Sized)  # such as a list of rows
Result = TypeVar("Result")


class Unfinished(NamedTuple):
    """The places where the build of a cache entry keeps its work so far."""

    files: Files
    folder: str  # in the store
    scratch: Path  # on this machine


@dataclass
class _StartedChunk:
    """A chunk on its way through the pool."""

    number: int
    items: int
    digest: int
    job: Job
    was_stored: bool = False


class ChunkRunner:
    """Applies a function to chunks of data. Without `unfinished` it stores nothing, and prints its progress."""

    def __init__(self, unfinished: Unfinished | None = None, cores: int | None = None) -> None:
        self._unfinished = unfinished
        self._cores = cores or usable_cores()
        self._shown_at = time.monotonic()

    def map(
        self,
        name: str,
        encode: Callable[[Chunk], Result],
        chunks: Iterable[Chunk],
        total: int | None = None,
        unit: str = "rows",
    ) -> Iterator[Result]:
        """Yield `encode(chunk)` for each chunk, in order.

        A build that continues reads all chunks again, and encodes only those without a stored result. How far the
        reading is ahead of the results depends on the number of cores, so no output may depend on that.

        Args:
            name: What the chunks are, such as `train`. It is shown, and no other pass of the build may have it.
            encode: It may run in a forked process or not at all, so it must have no effect but its result. Both the
                chunks and the results must be picklable.
            chunks: They must be cut alike in every build. One should take about a tenth of a second to encode.
            total: The number of items in all chunks, if it is known or can be estimated.
            unit: What the items are called in the lines of progress.
        """
        progress = _Progress(name, total, unit, self._show)
        chunks = iter(chunks)
        first_chunks = list(itertools.islice(chunks, 2))
        is_worth_forking = self._cores > 1 and len(first_chunks) > 1
        pool = ForkedPool(functools.partial(_encode_pickled, encode), size=self._cores if is_worth_forking else 0)
        with contextlib.closing(pool), self._parts(name) as parts:
            for chunk in self._started(itertools.chain(first_chunks, chunks), pool, parts):
                result = pool.result(chunk.job)
                if parts:
                    parts.add(chunk.number, chunk.digest, result, chunk.was_stored)
                progress.advance(chunk.items, chunk.was_stored)
                yield pickle.loads(result)

    def _started(self, chunks: Iterable[Chunk], pool: ForkedPool, parts: Parts | None) -> Iterator[_StartedChunk]:
        """Start each chunk that has no stored result. Yield each in order, once it is done or enough others wait."""
        in_flight: deque[_StartedChunk] = deque()
        most_in_flight = CHUNKS_IN_FLIGHT_PER_CORE * self._cores
        for number, items in enumerate(chunks):
            job = Job(pickle.dumps(items))
            chunk = _StartedChunk(
                number=number, items=len(items), digest=xxhash.xxh3_64_intdigest(job.argument), job=job
            )
            if parts:
                job.result = parts.find(number, chunk.digest)
                chunk.was_stored = job.result is not None
            if not chunk.was_stored:
                pool.submit(job)
            in_flight.append(chunk)
            while in_flight and (in_flight[0].job.result is not None or len(in_flight) >= most_in_flight):
                yield in_flight.popleft()
        yield from in_flight

    def _parts(self, name: str) -> contextlib.AbstractContextManager[Parts | None]:
        if not self._unfinished:
            return contextlib.nullcontext()
        files, folder, scratch = self._unfinished
        safe_name = xxhash.xxh3_64_hexdigest(name.encode())
        return contextlib.closing(Parts(files, f"{folder}/{safe_name}", scratch / f".parts-{safe_name}"))

    def showing_other_work(self) -> contextlib.AbstractContextManager[None]:
        """Return a block in which work outside `map`, such as a first reading of a large file, shows progress too.

        A process that only waits shows nothing, so that limits.stall still applies to it.
        """
        began = time.monotonic()
        cpu_seconds = time.process_time()

        def show_if_busy() -> None:
            nonlocal cpu_seconds
            earlier_cpu_seconds = cpu_seconds
            cpu_seconds = time.process_time()
            is_busy = cpu_seconds - earlier_cpu_seconds > BUSY_SHARE * PROGRESS_EVERY
            if is_busy and time.monotonic() - self._shown_at > 2 * PROGRESS_EVERY:
                self._show(f"Preparing the data: {time.monotonic() - began:,.0f} s so far.")

        return _repeating(show_if_busy, PROGRESS_EVERY)

    def _show(self, line: str) -> None:
        self._shown_at = time.monotonic()
        if self._unfinished:
            self._unfinished.files.write(f"{self._unfinished.folder}/{PROGRESS_FILE}", line.encode())
        else:
            print(line, file=sys.stderr, flush=True)


def _encode_pickled(encode: Callable[[Chunk], object], pickled_chunk: bytes) -> bytes:
    return pickle.dumps(encode(pickle.loads(pickled_chunk)))


class _Progress:
    """Counts the items of one pass, and shows a line about them every PROGRESS_EVERY seconds."""

    def __init__(self, name: str, total: int | None, unit: str, show: Callable[[str], None]) -> None:
        self._name = name
        self._total = total
        self._unit = unit
        self._show = show
        self._done = 0
        self._encoded = 0  # the items that count for the rate, which are those after the last stored result
        self._encoding_since = time.monotonic()
        self._shown_at = time.monotonic()

    def advance(self, items: int, was_stored: bool) -> None:
        """Count the items of a finished chunk."""
        self._done += items
        self._encoded += items
        if was_stored:
            self._encoded = 0
            self._encoding_since = time.monotonic()
        if time.monotonic() - self._shown_at >= PROGRESS_EVERY:
            self._show(self._line())
            self._shown_at = time.monotonic()

    def _line(self) -> str:
        facts = [f"{self._done:,} {self._unit}"]
        remaining = 0
        if self._total and self._done <= self._total:
            remaining = self._total - self._done
            facts.append(f"{self._done / self._total:.0%}")
        if self._encoded:
            rate = self._encoded / (time.monotonic() - self._encoding_since)
            facts.append(f"{rate:,.0f} a second")
            if remaining:
                facts.append(f"{format_duration(remaining / rate)} left")
        else:
            facts.append("kept from an earlier run")
        return f"Preparing the data ({self._name}): {', '.join(facts)}."


def prepared_folder(trial: Trial, key: str, build: Callable[[ChunkRunner, Path], None]) -> Path:
    """Return the folder that the store keeps under `key`, which `build` fills if need be. See `Trial.shared`.

    `build` is given a runner that continues where a killed build of this key stopped. It must be picklable, since it
    may run in a Ray task.
    """
    files = trial.context.shared_cache.files
    folder_in_store = unfinished_folder(trial.context.cache_key(key))
    with _relaying_progress(trial, f"{folder_in_store}/{PROGRESS_FILE}"):
        return trial.shared(key, functools.partial(_build_with_runner, build, files.address(), folder_in_store))


def _build_with_runner(
    build: Callable[[ChunkRunner, Path], None], store: str, folder_in_store: str, folder: Path
) -> None:
    files = open_files(store, patience=LONGEST_OUTAGE)
    files.remove([f"{folder_in_store}/{PROGRESS_FILE}"])
    runner = ChunkRunner(Unfinished(files=files, folder=folder_in_store, scratch=folder))
    try:
        with runner.showing_other_work():
            build(runner, folder)
    except TableError:  # mended data has another key, so nothing would ever use or remove these parts
        files.delete(folder_in_store)
        raise


def _relaying_progress(trial: Trial, progress_file: str) -> contextlib.AbstractContextManager[None]:
    """Return a block in which the driver is told of each new line of progress, which also counts as a sign of life.

    The lines pass through the store, since the builder may be another rank, another trial or a Ray task.
    """
    last_line = None

    def relay() -> None:
        nonlocal last_line
        line = trial.context.shared_cache.files.read(progress_file)
        if not line or line == last_line:
            return
        last_line = line
        if trial.context.options.debug:  # the trial has the terminal
            print(line.decode(), file=sys.stderr, flush=True)
        else:
            trial.context.tell(DataProgress(line.decode()))

    return _repeating(relay, PROGRESS_EVERY / 2)


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` on another thread every so many seconds during the block. A store that is down is no error."""
    block_ended = threading.Event()

    def repeat() -> None:
        while not block_ended.wait(seconds):
            with contextlib.suppress(StoreError):
                action()

    thread = threading.Thread(target=repeat, name="data-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        block_ended.set()
        thread.join()
