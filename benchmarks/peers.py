"""Runs us and the tools that people would use instead on the same work, as whole commands, with two slots.

A: Tune with a TorchTrainer in each trial. B: Tune with reuse_actors and no worker groups.
C: Optuna in two plain processes. D: the same with our workers' setting of malloc. All of them log to MLflow in SQLite.
"""

import argparse
import os
import statistics
import sys

from timing import HERE, measure, sweep_command
from workloads import MODEL

BERT_TRIALS, EMPTY_TRIALS = 40, 1000


def spread(values, unit, scale=1):
    middle, low, high = (f"{x * scale:,.1f}" for x in (statistics.median(values), min(values), max(values)))
    return f"{middle} {unit}" + f" ({low} to {high})" * (len(values) > 1)


def run(peer, kind, trials):
    print(f"{peer}: {trials} trials of {kind}", file=sys.stderr, flush=True)
    if peer == "sweep":
        return measure(sweep_command(kind, trials), trials, rerun=True)
    return measure([sys.executable, str(HERE / "runners.py"), peer, kind, str(trials), "{folder}"], trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", default="ABCD")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--a-trials", type=int, default=4, help="A is slow, so it runs this many, once, and is scaled up"
    )
    parser.add_argument("--data", help="a CSV with text and label columns; by default lines of Python's reference")
    options = parser.parse_args()
    if options.data:
        os.environ["BENCH_DATA"] = os.path.abspath(options.data)
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    found = {peer: {"whole": [], "first": [], "each": [], "rerun": []} for peer in (*options.peers, "sweep")}
    for repeat in range(options.repeats):
        for peer, row in found.items():
            if peer in "AB" and repeat:  # they take minutes, and are far behind
                continue
            counts = (options.a_trials,) * 2 if peer == "A" else (BERT_TRIALS, EMPTY_TRIALS)
            bert, empty = run(peer, "bert", counts[0]), run(peer, "0", counts[1])
            if peer == "A":  # its trials end in pairs, so its pace is that of the pairs after the first
                pace = [
                    (max(x[2] for x in t.trials) - sorted(x[2] for x in t.trials)[1]) / (counts[0] - 2)
                    for t in (bert, empty)
                ]
                row["whole"].append(bert.seconds + pace[0] * (BERT_TRIALS - counts[0]))
                row["each"].append(pace[1])
            else:
                row["whole"].append(bert.seconds)
                row["each"].append(empty.each_trial)
            row["first"].append(bert.first_result)
            row["rerun"] += [bert.rerun] if bert.rerun else []
    print(f"| | {BERT_TRIALS} BERT fine-tunes | First result | Each trial that does nothing |\n|---|---|---|---|")
    for peer, row in found.items():
        name = f"A, scaled from {options.a_trials} trials" if peer == "A" else peer
        print(
            f"| {name} | {spread(row['whole'], 's')} | {spread(row['first'], 's')} | {spread(row['each'], 'ms', 1000)} |"
        )
    for peer in options.peers:
        ratios = [
            statistics.median(found["sweep"][x]) / statistics.median(found[peer][x]) for x in ("whole", "first", "each")
        ]
        print(f"| sweep / {peer} | " + " | ".join(f"{ratio:.3g}" for ratio in ratios) + " |")
    print(f"\nRerunning the finished sweep: {spread(found['sweep']['rerun'], 's')}")


if __name__ == "__main__":
    main()
