"""Prints each figure as soon as it is measured. Every measurement has a new process, and a failed one ends no other."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.processes import PROCESSES, apart, at_once

PARTS = ("gpt", "lora", "warm", "sharing", "loss", "compiled")
TIMES_TRAINER, SHARE_OF_PEAK = 1.3, 0.4  # the goals


def rate(*runs):
    return sum(run["tokens"] for run in runs) / (max(run["end"] for run in runs) - min(run["start"] for run in runs))


def gib(size):
    return f"{size / 2**30:.2f} GiB" if size else "unknown"


class Benchmark:
    def __init__(self, folder, tiny):
        self.folder, self.tiny, self.specs = folder, tiny, {}
        self.device, self.peak_flops, description = apart("ours:machine")
        if self.device == "cpu" and not tiny:
            sys.exit("torch sees no GPU. --tiny tries the benchmark itself on a CPU.")
        print(description, flush=True)

    def workload(self, name, *more):
        if name not in self.specs:
            self.specs[name] = apart(f"workloads:{name}", self.folder, self.tiny, *more)
        return self.specs[name]

    def compare(self, title, spec, cudnn_attention=True):
        ours = apart("ours:train", spec, self.folder, self.device)
        self.show(f"{title}, ours", ours, ours["flops"])
        theirs = apart("theirs:train", spec, self.folder, self.device, ours.get("examples"), cudnn_attention)
        self.show(f"{title}, Trainer", theirs, ours["flops"])
        print(f"{title}: {rate(ours) / rate(theirs):.2f} times the Trainer (the goal is {TIMES_TRAINER})")

    def show(self, title, run, flops):
        share = f"{rate(run) * flops / self.peak_flops:.1%}" if self.peak_flops else "an unknown share"
        goal = f" (the goal is {SHARE_OF_PEAK:.0%})" * (title.startswith("GPT") and title.endswith("ours"))
        print(f"{title}: {rate(run):,.0f} tokens/s, {share} of peak FLOPs{goal}, peak memory {gib(run['peak'])}")

    def gpt(self):
        self.compare("GPT", spec := self.workload("gpt"))
        print(f"GPT: a dry run gives {gib(apart('ours:predicted_peak', spec, self.device))}")

    def compiled(self):
        spec = self.workload("gpt")
        self.compare("GPT compiled", {**spec, "train": {**spec["train"], "compile": True}})

    def lora(self):
        spec = self.workload("lora", self.device)
        # Neither side recomputes activations. The Trainer avoids cuDNN's attention as we do, so no side times its plans.
        self.compare("LoRA", spec, cudnn_attention=False)

    def warm(self):
        for title, spec in (("small GPT", self.workload("small_gpt")), ("LoRA", self.workload("lora", self.device))):
            print(f"Between warm trials, {title}: {apart('ours:gap', spec, self.folder, self.device):.3f} s")

    def sharing(self):
        spec, rates = self.workload("small_gpt"), {}
        with PROCESSES.Manager() as manager:
            for count in (1, 2, 4):
                rates[count] = rate(
                    *at_once(count, "ours:train", spec, self.folder, self.device, manager.Barrier(count))
                )
                print(f"{count} small at once: {rates[count]:,.0f} tokens/s, {rates[count] / rates[1]:.2f} times one")

    def loss(self):
        if self.device == "cuda":
            theirs, ours = apart("ours:loss_memory", 8 * 2048, 50_304)
            print(f"The GPT's loss, for one micro batch: {gib(ours)}, and {gib(theirs)} with torch's")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tiny", action="store_true", help="tiny models, whose figures mean nothing")
    options, failed = parser.parse_args(), False
    sys.stdout.reconfigure(line_buffering=True)
    # One GPU, or the Trainer would spread over all.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(CUDA_VISIBLE_DEVICES=first, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ["OMP_NUM_THREADS"] = "1"  # as a worker has by default
    with tempfile.TemporaryDirectory(prefix="sweep-gpu-") as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        benchmark = Benchmark(Path(folder), options.tiny)
        for part in options.only:
            try:
                getattr(benchmark, part)()
            except Exception as error:
                failed = True
                print(f"{part} failed: {error.__cause__ or error}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
