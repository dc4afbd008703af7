import gc
import os
import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from orchestrator.cluster.embedded import LOOPBACK_ENV, EmbeddedCluster
from tests.support import servers
from tests.support.project import Project

S3_PORT = servers.free_port()
# Before any cluster starts, so that its workers have these too.
os.environ.update({**LOOPBACK_ENV, **servers.s3_environment(S3_PORT), "MLFLOW_DISABLE_TELEMETRY": "true"})
for name in ("RAY_ADDRESS", "SWEEP_STORE", "MLFLOW_TRACKING_URI", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)

gc.set_threshold(100_000)  # as the command does. Collecting often slows the large libraries' imports

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# `make test-fast` leaves out the tests with these fixtures, those under these paths, and those marked `slow`.
SLOW_FIXTURES = {"cluster", "hub_model", "browser", "s3_server"}
SLOW_PATHS = (
    "tests/cli/test_delete.py",
    "tests/cluster/",
    "tests/driver/test_chain.py",
    "tests/recipes/chat/test_judge.py",
    "tests/recipes/chat/test_tokens.py",
    "tests/recipes/chat/test_training.py",
    "tests/recipes/script/test_libraries.py",
    "tests/recipes/test_classify.py",
    "tests/recipes/test_field_data.py",
    "tests/recipes/test_gpt.py",
    "tests/recipes/test_labels.py::test_each_task_learns",
    "tests/recipes/test_mlflow_loaders.py",
    "tests/recipes/test_mup.py",
    "tests/recipes/test_sources.py",
    "tests/results/test_export.py",
    "tests/reuse/",
    "tests/search/test_kills.py",
    "tests/sharing/test_exactness.py",
    "tests/sharing/test_own_code.py",
    "tests/test_gpu_benchmark.py",
    "tests/tracking/test_database.py",
    "tests/tracking/test_models.py",
    "tests/tracking/test_ui.py",
    "tests/training/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:  # in one process, so that there is one cluster
            item.add_marker(pytest.mark.xdist_group("cluster"))
        if SLOW_FIXTURES.intersection(item.fixturenames) or item.nodeid.startswith(SLOW_PATHS):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    from orchestrator.training.devices import DEVICES

    if item.get_closest_marker("long") and not os.environ.get("SWEEP_TEST_LONG"):
        pytest.skip("run `make test-long`")
    for name in ("gpu", "trainium"):
        if item.get_closest_marker(name) and not DEVICES[name].available():
            pytest.skip(f"needs a {name} device")


@pytest.fixture(scope="session", autouse=True)
def machine_cache(tmp_path_factory):
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
    )
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder with `data` and `cases`."""
    if not os.environ.get("SWEEP_TEST_DATA"):
        pytest.skip("SWEEP_TEST_DATA is not set")
    return Path(os.environ["SWEEP_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def hub_model():
    """Downloads a small real model and gives its name, or skips where the hub cannot be reached."""

    def fetch(name):
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
        return name

    return fetch


@pytest.fixture(scope="session")
def cluster(machine_cache):
    """The one cluster that the tests share. It declares four CPUs."""
    preload = ["orchestrator.recipes.gpt.run", "torch._dynamo", "transformers.modeling_layers"]
    embedded = EmbeddedCluster(preload, resources={"CPU": 4, "GPU": 0})
    yield embedded.wait()["address"]
    embedded.close()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, for commands that need no cluster."""
    monkeypatch.chdir(tmp_path)
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture
def project(folder, cluster):
    """The same, with `sweep run` going to the shared cluster."""
    folder.env["RAY_ADDRESS"] = cluster
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not servers.weed():
        pytest.skip("SeaweedFS's `weed` is not installed")
    with servers.s3_server(tmp_path_factory.mktemp("s3"), S3_PORT):
        yield


@pytest.fixture
def s3(s3_server):
    """A new prefix in a real bucket."""
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
