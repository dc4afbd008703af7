"""bitsandbytes, on any x86 CPU, as it behaves on one with AVX512-BF16."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys, types
from orchestrator.training import hub_kernels

ctypes.CDLL.has_avx512bf16_cpu = lambda library: True
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda name, version: print(name)
if sys.argv[1] == "refuse":
    hub_kernels.refuse()
import bitsandbytes
assert sys.modules["kernels"] is kernels
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only the library for x86 has that kernel")
def test_bitsandbytes_asks_the_hub_for_no_kernel():
    left_alone, refused = (
        subprocess.run([sys.executable, "-c", PROGRAM, mode], capture_output=True, text=True, check=True)
        for mode in ("leave", "refuse")
    )
    assert left_alone.stdout == "kernels-community/quantization-bitsandbytes\n"
    assert refused.stdout == "" and "kernels" not in refused.stderr


def test_workers_and_sweep_debug_refuse_it(project):
    source = """
    import ctypes, sys, types

    def main(params, trial):
        asked = []
        ctypes.CDLL.has_avx512bf16_cpu = lambda library: True
        sys.modules["kernels"] = types.ModuleType("kernels")
        sys.modules["kernels"].get_kernel = lambda name, version: asked.append(name)
        import bitsandbytes
        return len(asked)
    """
    project.function(source, resources={"reuse": False})
    assert [trial["score"] for trial in project.run().trials] == [0]
    assert "Score: loss = 0" in project.sweep("debug", "sweep.yaml").out
