"""Real S3 and MLflow servers on loopback, for tests and benchmarks."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUCKET = "sweeps"
PORTS = iter(random.SystemRandom().sample(range(20000, 22700), 2000))


def free_port():
    """Below the kernel's own range, so that no connection takes it before the server does."""
    return next(port for port in PORTS if succeeds(lambda port=port: socket.create_server(("127.0.0.1", port)).close()))


def wait_for(condition, what, seconds=120, every=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(every)
    return result


def succeeds(action):
    try:
        action()
    except Exception:
        return False
    return True


@contextlib.contextmanager
def process(command, log, **options):
    """In a session of its own, so that it and its children end together."""
    with open(log, "ab") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def weed():
    return shutil.which("weed") or shutil.which("weed", path=ROOT / ".tools" / "bin")


def s3_environment(port, host="127.0.0.1"):
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_DEFAULT_REGION": "us-east-1"}
    return {**keys, "AWS_ENDPOINT_URL": f"http://{host}:{port}", "AWS_EC2_METADATA_DISABLED": "true"}


@contextlib.contextmanager
def s3_server(folder, port, host="127.0.0.1"):
    import boto3

    command = [weed(), "server", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", "-s3", f"-s3.port={port}"]
    command += [
        f"-{name}={free_port()}" for x in ("master", "volume", "filer") for name in (f"{x}.port", f"{x}.port.grpc")
    ]
    command += [f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-master.peers=none"]
    variables = s3_environment(port, host)
    with process(command, Path(folder, "log"), env={**os.environ, **variables}, cwd=folder):
        client = boto3.client(
            "s3",
            endpoint_url=variables["AWS_ENDPOINT_URL"],
            aws_access_key_id=variables["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=variables["AWS_SECRET_ACCESS_KEY"],
            region_name=variables["AWS_DEFAULT_REGION"],
        )
        wait_for(lambda: succeeds(lambda: socket.create_connection((host, port)).close()), "the S3 server", 60)
        wait_for(lambda: succeeds(lambda: client.create_bucket(Bucket=BUCKET)), "the bucket")
        wait_for(lambda: succeeds(lambda: client.put_object(Bucket=BUCKET, Key="ready", Body=b"1" * 9000)), "a write")
        yield


@contextlib.contextmanager
def mlflow_server(folder, port, host="127.0.0.1"):
    command = [sys.executable, "-m", "mlflow", "server", "--host", host, "--port", str(port), "--workers", "1"]
    command += [
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
        "--artifacts-destination",
        f"{folder}/artifacts",
    ]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with process(command, Path(folder, "mlflow.log"), env={**os.environ, **quiet}, cwd=folder) as child:
        address = f"http://{host}:{port}"
        wait_for(lambda: succeeds(lambda: urllib.request.urlopen(f"{address}/health", timeout=2)), "MLflow")
        yield child, address
