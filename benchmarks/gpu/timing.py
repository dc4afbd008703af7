import time

import torch

from benchmarks.gpu.workloads import WARM_STEPS


def now():
    """Once the GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()


class Timing:
    """Of the steps after the warm ones. It waits for the GPU only where they begin and end."""

    def __init__(self, together=None):
        self.together = together  # a barrier, for trials that share the GPU

    def after(self, step, steps, tokens):
        if step == WARM_STEPS:
            if self.together:
                self.together.wait(300)
            self.start, self.before = now(), tokens
        elif step == steps:
            self.end, self.tokens = now(), tokens - self.before

    def result(self):
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None
        return {"tokens": self.tokens, "start": self.start, "end": self.end, "peak": peak}
