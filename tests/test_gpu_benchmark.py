import os
import subprocess
import sys

from tests.support.servers import ROOT

LACKING = ["ray", "mlflow", "omegaconf", "boto3", "datasets", "optuna", "tenacity", "plotly", "bitsandbytes"]


def test_it_runs_without_what_a_stock_image_lacks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({LACKING}))")
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--only", "gpt", "lora"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("times the Trainer") == 2, done.stdout + done.stderr
