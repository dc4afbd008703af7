"""Data is prepared in chunks: in order, on several cores, and so that a kill loses little."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from orchestrator.data.faults import TableError
from orchestrator.store.backends.factory import open_files
from orchestrator.training import chunk_parts, chunks
from orchestrator.training.chunks import ChunkRunner, Unfinished
from orchestrator.training.forked_pool import ProcessDied, usable_cores


def numbered(count, size=3):
    return (list(range(start, start + size)) for start in range(0, count * size, size))


@pytest.fixture
def no_child_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_results_come_in_order_and_few_chunks_are_read_ahead(cores, no_child_is_left):
    read = []

    def reading():
        for chunk in numbered(60):
            read.append(chunk)
            yield chunk

    def encode(chunk):
        time.sleep(0.1 if chunk[0] == 6 else 0)
        return sum(chunk), os.getpid(), bytes(300_000)  # more than a pipe holds

    results = []
    for result in ChunkRunner(cores=cores).map("rows", encode, reading()):
        assert len(read) - len(results) <= 3 * cores
        results.append(result[:2])
    assert [total for total, _ in results] == [sum(chunk) for chunk in numbered(60)]
    assert (os.getpid() in {pid for _, pid in results}) == (cores == 1)


def test_one_chunk_or_none_forks_nothing():
    runner = ChunkRunner(cores=4)
    assert list(runner.map("rows", lambda chunk: os.getpid(), [[1]])) == [os.getpid()]
    assert list(runner.map("rows", len, [])) == []


def test_an_exception_arrives_as_it_is(no_child_is_left):
    class Unpicklable(Exception):
        pass

    def encode(chunk):
        if 9 in chunk:
            raise Unpicklable("row 9")

    with pytest.raises(Unpicklable, match="row 9"):
        list(ChunkRunner(cores=2).map("rows", encode, numbered(20)))


def test_a_process_that_dies_is_an_error(no_child_is_left):
    def encode(chunk):
        if 9 in chunk:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(ProcessDied, match="signal 9"):
        list(ChunkRunner(cores=2).map("rows", encode, numbered(20)))


def test_progress_gives_the_share_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(chunks, "PROGRESS_EVERY", 0)
    list(ChunkRunner(cores=1).map("train", sum, numbered(4), total=12))
    line = capsys.readouterr().err.splitlines()[1]
    assert line.startswith("Preparing the data (train): 6 rows, 50%, ") and line.endswith(" left.")


@pytest.mark.parametrize("is_on_s3", [False, True])
def test_only_chunks_without_a_stored_result_are_encoded(is_on_s3, request, tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_parts, "PART_SECONDS", 0)
    files = open_files(request.getfixturevalue("s3") if is_on_s3 else str(tmp_path / "store"))
    runner = ChunkRunner(Unfinished(files, "unfinished", tmp_path), cores=1)
    encoded = []

    def encode(chunk):
        encoded.append(chunk)
        return sum(chunk)

    list(runner.map("train", encode, [[1], [2], [3]]))
    encoded.clear()
    assert list(runner.map("train", encode, [[1], [20], [3], [4]])) == [1, 20, 3, 4]
    assert list(runner.map("validation", encode, [[1]])) == [1]
    assert encoded == [[20], [4], [1]]


def test_a_short_build_stores_no_parts_and_bad_data_leaves_none(tmp_path, monkeypatch):
    def build(runner, folder):
        list(runner.map("train", sum, numbered(5)))
        stored.append(len(list(tmp_path.glob("store/**/results"))))
        raise TableError("A row is bad.")

    stored = []
    for seconds in (1000, 0):
        monkeypatch.setattr(chunk_parts, "PART_SECONDS", seconds)
        with pytest.raises(TableError):
            chunks._build_with_runner(build, str(tmp_path / "store"), "unfinished", tmp_path)
    assert stored == [0, 5] and not list(tmp_path.glob("store/**/results"))


BUILDER = """
    import functools, os, signal, sys, time, psutil
    from orchestrator.store.backends.factory import open_files
    from orchestrator.store.cache import SharedCache, unfinished_folder
    from orchestrator.training import chunk_parts, chunks

    store, kill_at = sys.argv[1], int(sys.argv[2])
    chunk_parts.PART_SECONDS = 0.03
    chunks.usable_cores = lambda: 3

    def encode(chunk):
        time.sleep(0.02)
        return chunk[0], kill_at

    def build(runner, folder):
        with open(folder / "rows", "w") as file:
            for number, run in runner.map("train", encode, ([number] for number in range(60))):
                print(number, run, file=file)
                if number == kill_at:
                    print(*(child.pid for child in psutil.Process().children()), flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)

    build = functools.partial(chunks._build_with_runner, build, store, unfinished_folder("key"))
    print(SharedCache(open_files(store)).entry("key", build))
"""


def test_a_killed_build_continues_and_leaves_nothing_behind(tmp_path):
    def run(kill_at):
        command = [sys.executable, "-c", textwrap.dedent(BUILDER), str(tmp_path), str(kill_at)]
        # This returns only once the forked processes have closed their output too.
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120).stdout.strip()

    for kill_at in (20, 40):
        assert run(kill_at)
        assert len(list(tmp_path.glob(".cache/.building-*"))) == 1
    folder = tmp_path / run(-1)
    rows = [line.split() for line in (folder / "rows").read_text().splitlines()]
    assert [int(number) for number, _ in rows] == list(range(60))
    assert [rows[number][1] for number in (0, 25, 59)] == ["20", "40", "-1"]
    assert os.listdir(folder) == ["rows"]
    assert not list(tmp_path.glob(".cache/.building-*")) and not (tmp_path / ".cache/key/unfinished").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="control groups")
@pytest.mark.parametrize(
    ("membership", "limits", "cores"),
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {}, 8),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_quota_limits_the_cores(membership, limits, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
