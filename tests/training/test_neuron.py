"""The tests for Trainium, on the stand-in. It changes torch for a whole process, so they run in another."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import ROOT


@pytest.mark.long
def test_trainium_by_the_rules_in_its_source(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "trainium", "tests/training/test_devices.py"]
    command += ["-k", "not sweep and not fp16", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "tests/support/neuron")}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-5000:]
