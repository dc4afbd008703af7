import contextlib
import subprocess

import pytest

from tests.support import hosts, jobs


@pytest.fixture
def network(tmp_path):
    if not hosts.possible():
        pytest.skip("needs root, iproute2 and network namespaces")
    with contextlib.closing(hosts.Network(tmp_path)) as made:
        yield made


@pytest.fixture(scope="module")
def job_head():
    with jobs.job_head() as head:
        yield head


@pytest.fixture
def small_disk(project):
    """Mounts a disk of the given size as `disk` in the project."""
    disk = project.folder / "disk"

    def mount(size):
        disk.mkdir()
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], capture_output=True
        ).returncode:
            pytest.skip("cannot mount a small disk")
        return disk

    yield mount
    if disk.is_mount():
        subprocess.run(["umount", "--lazy", disk], check=True)
