"""Times three questions from start to exit, for a sweep and for an Optuna and transformers script, on two cores.

lora: which LoRA rank and learning rate? lengths: what is the loss at eight run lengths? wide: which learning rate for
a GPT eight times wider? It exits with 1 where our mean loss over the seeds is more than 1% above the peer's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import orchestrator
from benchmarks.questions import ours, workloads

ROOT = Path(__file__).parents[2]
PRUNERS = {
    "lora": "halving",
    "lengths": "none",
    "wide": "gentle halving",
}  # the peer's best, from a seed that is not measured
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}


class Answer(NamedTuple):
    seconds: float
    runs: list  # those at full size that ended: dicts of `params`, `loss` and `time`, from the command's start
    steps: int  # at full size

    def losses(self, question):
        if question == "lengths":
            return [run["loss"] for run in sorted(self.runs, key=lambda x: list(x["params"].values()))]
        return [min(run["loss"] for run in self.runs)]

    def first_below(self, loss):
        """When it could have stopped, had it known the best loss beforehand."""
        return min((run["time"] for run in self.runs if run["loss"] <= loss), default=self.seconds)


def timed(arguments, folder):
    began = time.time()
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, env=os.environ | QUIET, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode()[-3000:])
    return began, time.time() - began


def by_us(question, seed, folder, pruner):
    Path(folder, "question.json").write_text(json.dumps(getattr(ours, question)(seed)))
    began, seconds = timed(["orchestrator", "run", "question.json"], folder)
    results = orchestrator.results(f"{folder}/runs/question")
    runs = [
        {
            "params": row["params"] | row.get("borrowed", {}),
            "loss": row["score"],
            "time": results.outcome.find(row["id"]).last_heard - began,
        }
        for row in results.trials
        if row["state"] == "completed"
    ]
    return Answer(seconds, runs, results.compute["steps"])


def by_the_peer(question, seed, folder, pruner):
    began, seconds = timed(["benchmarks.questions.theirs", question, str(seed), pruner], folder)
    rows = [json.loads(line) for line in Path(folder, "trials.jsonl").read_text().splitlines()]
    runs = [row | {"time": row["time"] - began} for row in rows if row["loss"] is not None and row["loss"] < 1e9]
    return Answer(seconds, runs, sum(row["steps"] for row in rows))


def answer(side, question, seed, options):
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_data(folder, options.data)
        found = SIDES[side](question, seed, folder, options.pruner or PRUNERS[question])
    losses, best = ", ".join(f"{x:.4f}" for x in found.losses(question)), min(found.runs, key=lambda x: x["loss"])
    print(
        f"{question}, seed {seed}, {side}: {found.seconds:.1f} s, {found.steps:,} steps at full size, loss {losses}, "
        f"best at {best['params']}",
        flush=True,
    )
    return found


def compare(question, us, peer):
    """Gives the speed-up, how far our mean loss lies above the peer's at most, and the table's row."""
    seconds = [statistics.fmean(x.seconds for x in side) for side in (us, peer)]
    losses = [list(map(statistics.fmean, zip(*(x.losses(question) for x in side), strict=True))) for side in (us, peer)]
    gap = max(own / theirs - 1 for own, theirs in zip(*losses, strict=True))
    ratios = [theirs.seconds / own.seconds for own, theirs in zip(us, peer, strict=True)]
    marks = [x.losses(question)[0] * (1 + workloads.TOLERANCE) for x in peer]
    early = statistics.fmean(x.first_below(mark) for x, mark in zip(peer, marks, strict=True))
    cells = [question, *(f"{x:.0f} s" for x in seconds)]
    cells += [f"{seconds[1] / seconds[0]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
    cells += [f"{losses[0][-1]:.4f}, {losses[1][-1]:.4f}", f"{gap:+.2%}", f"{early:.0f} s" * (question != "lengths")]
    return seconds[1] / seconds[0], gap, f"| {' | '.join(cells)} |"


SIDES = {"us": by_us, "peer": by_the_peer}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", help="by default all three")
    parser.add_argument("--data", help=workloads.write_data.__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--side", choices=list(SIDES), help="run only this one")
    parser.add_argument("--pruner", help="another of the peer's pruners")
    options = parser.parse_args()
    from huggingface_hub import snapshot_download

    snapshot_download(workloads.LORA_MODEL, allow_patterns=["*.json", "model.safetensors"])
    sides, rows = [options.side] if options.side else list(SIDES), []
    for question in options.questions or PRUNERS:
        answers = [[answer(side, question, seed, options) for side in sides] for seed in options.seeds]
        rows += [] if options.side else [compare(question, *zip(*answers, strict=True))]
    if rows:
        header = ["Question", "Us", "Peer", "Speed-up", "Losses", "Ours above", "Peer within 1% of its best after"]
        print("", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(row for _, _, row in rows), sep="\n")
        print(f"\nGeometric mean: {statistics.geometric_mean(ratio for ratio, _, _ in rows):.2f}")
        sys.exit(any(gap > workloads.TOLERANCE for _, gap, _ in rows))


if __name__ == "__main__":
    main()
