import pytest

from orchestrator.commands.doctor import versions
from orchestrator.core.errors import StoreError
from orchestrator.store import checkup
from tests.support import servers
from tests.support.faults import Bucket

ALL = ["store", "tracker", "cluster", "versions", "workers", "collective", "step", "checkpoint"]


def doctor(project, *arguments, status):
    return {
        check["name"]: check for check in project.sweep("doctor", "--json", *arguments, status=status).json["checks"]
    }


def test_all_is_well_and_nothing_stays(project):
    lines = project.sweep("doctor").out.splitlines()
    assert [line.split()[:2] for line in lines] == [["ok", name] for name in ALL]
    assert "2 workers" in lines[4] and list(project.folder.iterdir()) == []


@pytest.mark.long
def test_a_spec_on_s3_with_a_dead_tracker_and_a_wrong_collective(project, s3):
    from orchestrator.store.backends.factory import open_files

    project.write("site/sitecustomize.py", "import torch.distributed as dist\ndist.all_reduce = lambda *_, **__: None")
    resources = {"workers": 2, "env": {"PYTHONPATH": str(project.folder / "site"), "KEY": "${env:KEY}"}}
    resources["env"] |= {"WRITTEN_TOKEN": "made-up-1", "MIRROR": "https://me:made-up-2@mirror.invalid"}
    tracking = {"uri": f"http://me:hunter2@127.0.0.1:{servers.free_port()}"}
    project.function("def main(params, trial): return 1", store=s3, tracking=tracking, resources=resources)
    project.env["KEY"] = "a-secret-key"
    found = doctor(project, "sweep.yaml", status=1)
    assert [name for name in ALL if found[name]["status"] == "failed"] == ["tracker", "collective"]
    assert "came out wrong" in found["collective"]["detail"] and "NCCL_SOCKET_IFNAME" in found["collective"]["advice"]
    assert found["checkpoint"]["status"] == "skipped" and "hunter2" not in str(found)
    assert open_files(s3).list("") == {}


def test_a_store_that_is_a_file_and_a_cluster_that_is_not_there(folder):
    folder.write("runs", "a file")
    found = doctor(folder, "tracking=false", f"--address=127.0.0.1:{servers.free_port()}", status=1)
    assert [found[name]["status"] for name in ALL] == ["failed", "skipped", "failed", *["skipped"] * 5]
    assert all(check["advice"] for check in found.values() if check["status"] == "failed")


def test_a_bucket_that_ignores_conditions_or_deletes():
    for attempt in (checkup.try_conditional_writes, checkup.try_deletes):
        attempt(Bucket(), "probe")
    (careless := Bucket()).create = lambda name, data: careless.write(name, data) is None
    careless.remove = lambda names: None
    with pytest.raises(StoreError, match="two drivers"):
        checkup.try_conditional_writes(careless, "probe")
    with pytest.raises(StoreError, match="pile up"):
        checkup.try_deletes(careless, "probe")


def test_versions_that_differ_are_named():
    addresses = {node: node.upper() for node in "abc"}
    own = {"torch": "2.13.0", "sweep": "1"}
    assert list(versions.differences(own, {"a": own, "b": {"torch": "2.11.0"}, "c": None}, addresses)) == [
        "B has torch 2.11.0, not 2.13.0; sweep missing, not 1.",
        "C could not run a task.",
    ]
