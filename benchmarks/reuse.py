"""Measures what it costs to know whether a stored result still holds, and exits with 1 if a target is missed.

    python -m benchmarks.reuse check [--files 100000] [--gib 2]
    python -m benchmarks.reuse overhead [--rounds 5]

`check` runs a sweep whose trials read many small files and one large one, and times its reruns from start to exit.
`overhead` runs real trials in new processes, with and without the recording of their reads.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
MAX_CHECK_SECONDS = 3.0
MAX_OVERHEAD = 0.03
FILES_PER_FOLDER = 1000
IMAGES = 10_000

READER = """
import pathlib
def main(params, trial):
    with open("large.bin", "rb") as file:
        file.read(1)
    return params["x"] + sum(len(path.read_bytes()) for path in pathlib.Path("data").rglob("*.txt"))
"""
IMAGE_TRAINER = """
import pathlib, numpy, torch
from PIL import Image

class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = sorted(pathlib.Path("images").glob("*/*.jpg"))
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        pixels = numpy.array(Image.open(self.paths[index]).resize((32, 32)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, int(self.paths[index].parent.name)

def main(params, trial):
    nn = torch.nn
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        for images, labels in torch.utils.data.DataLoader(Images(), batch_size=64, shuffle=True, num_workers=1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
"""
BERT_TRAINER = f"""
import sys
sys.path.insert(0, {str(HERE)!r})
import workloads
def main(params, trial):
    for x in (0.2, 0.5, 0.8):
        workloads.work("bert", x)
"""
SPEC = {
    "name": "reuse",
    "recipe": "function",
    "function": "train.py:main",
    "params": {"x": 0},
    "space": {"params.x": [1, 2, 3, 4]},
    "objective": {"minimize": "loss"},
    "tracking": False,
}


def bytes_read_so_far():
    """Return the bytes that this process and its finished children have read, from the disk or from memory."""
    return int(Path("/proc/self/io").read_text().split()[1])


def timed_command(command):
    """Run a `sweep` command on the spec, and return its seconds, the MiB that it read, and what it said."""
    bytes_before = bytes_read_so_far()
    began = time.perf_counter()
    words = [sys.executable, "-m", "orchestrator", command, "reuse.yaml"]
    ended = subprocess.run(words, capture_output=True, text=True, check=True)
    return time.perf_counter() - began, (bytes_read_so_far() - bytes_before) / 2**20, ended.stderr + ended.stdout


def check(files, gib):
    """Time the reruns of a sweep with many inputs. Return whether the targets are met."""
    Path("train.py").write_text(READER)
    Path("reuse.yaml").write_text(json.dumps(SPEC))
    paths = [Path(f"data/{index // FILES_PER_FOLDER}/{index}.txt") for index in range(files)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{index}\n" * 100)
    with open("large.bin", "wb") as file:
        for _ in range(gib * 16):
            file.write(os.urandom(2**26))

    def show(label, command, expected, repeats=1):
        runs = [timed_command(command) for _ in range(repeats)]
        seconds = statistics.median(seconds for seconds, _, _ in runs)
        mib = max(mib for _, mib, _ in runs)
        assert all(expected in said for _, _, said in runs), runs[-1][2]
        print(f"{label:<44} {seconds:6.2f} s {mib:8,.0f} MiB read", flush=True)
        return seconds < MAX_CHECK_SECONDS and mib < gib * 2**9

    print(f"{'The first run, of four trials':<44} {timed_command('run')[0]:6.2f} s", flush=True)
    verdicts = [show("A rerun", "run", "4 reused", 5), show("plan", "plan", "4 done", 5)]
    for path in (*paths, Path("large.bin")):
        path.touch()
    show("The first rerun after all files are touched", "run", "4 reused")
    verdicts.append(show("Later ones", "run", "4 reused", 5))
    paths[-1].write_text("changed")
    verdicts.append(show("plan, after one file has changed", "plan", "4 stale", 5))
    return all(verdicts)


def run_trial(is_recorded):
    """Run train.py's function in this process, as a worker would or with nothing around it. Print its costs."""
    from orchestrator.core import usercode
    from orchestrator.core.assignment import AttemptOptions
    from orchestrator.core.encoding import encode
    from orchestrator.core.platforms import keep_freed_memory
    from orchestrator.core.reads import ReadTable
    from orchestrator.driver.assignments import build_assignment
    from orchestrator.driver.read_intake import used_record
    from orchestrator.recipes.capture import taps
    from orchestrator.spec.loading import load
    from orchestrator.store.cache import SharedCache
    from orchestrator.store.sweeps import SweepStore
    from orchestrator.trial.overlay import Overlay
    from orchestrator.trial.reads import Reads
    from orchestrator.worker.inputs import localize

    keep_freed_memory()  # as a worker does. With malloc's defaults, the time varies by 15% with the heap's layout
    spec = load(SPEC)
    trial = spec.cells[0].first
    store = SweepStore(spec.settings.store_location, "reuse")
    options = {"pins": {}, "judge_every_report": False, "options": AttemptOptions()}
    assignment = build_assignment(trial, spec, trial_id=trial.id, store=store, **options)
    cpu_before = time.process_time()
    if is_recorded:
        reads = Reads()
        _, guard = localize(assignment, SharedCache(store.files), {}, reads)
        overlay = Overlay(reads.note_here)
        overlay.root = guard.root
        reads.watch_this_process(overlay)
        overlay.install()
        guard.share_with_children()
        taps.install({name: tap for name, tap in taps.TAPS.items() if tap[0] == "files"})
    usercode.load(trial.config.function)({}, None)
    rows = 0
    if is_recorded:
        record = used_record(trial.id, trial, guard.recording.finish(), ReadTable())
        rows = len(json.loads(encode(record))["new"])
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = time.process_time() - cpu_before + children.ru_utime + children.ru_stime
    print(json.dumps({"cpu": cpu_seconds, "rows": rows}))


def write_images():
    import numpy
    from PIL import Image

    generator = numpy.random.default_rng(0)
    for index in range(IMAGES):
        path = Path(f"images/{index % 10}/{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (16, 16, 3), dtype="uint8")).resize((128, 128)).save(path)


def side_by_side():
    """Run a trial bare and recorded at the same time on one core, so that both meet the same load. Return their costs."""
    quiet = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "BENCH_LOG": os.devnull, "PYTHONPATH": str(HERE.parent)}
    options = {"env": os.environ | quiet, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    sides = [
        subprocess.Popen([sys.executable, "-m", "benchmarks.reuse", side], **options) for side in ("bare", "recorded")
    ]
    return [json.loads(side.communicate()[0].splitlines()[-1]) for side in sides]


def overhead(rounds):
    """Compare the CPU time of real trials with and without recording. Return whether the target is met."""
    write_images()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    verdicts = []
    trials = {"Three BERT fine-tunes": BERT_TRAINER, f"A CNN on {IMAGES:,} JPEG files": IMAGE_TRAINER}
    for name, source in trials.items():
        Path("train.py").write_text(source)
        pairs = [side_by_side() for _ in range(rounds)]
        shares = sorted(recorded["cpu"] / bare["cpu"] - 1 for bare, recorded in pairs)
        bare_seconds = statistics.median(bare["cpu"] for bare, _ in pairs)
        median = statistics.median(shares)
        cost = f"{median:+.1%} ({shares[0]:+.1%} to {shares[-1]:+.1%})"
        print(f"{name}: {bare_seconds:.1f} s, {pairs[0][1]['rows']:,} reads, {cost}", flush=True)
        verdicts.append(median < MAX_OVERHEAD)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["check", "overhead", "bare", "recorded"])
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--gib", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.part in ("bare", "recorded"):
        run_trial(is_recorded=arguments.part == "recorded")
        return 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        is_met = check(arguments.files, arguments.gib) if arguments.part == "check" else overhead(arguments.rounds)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
