"""What a worker makes of its device. torch's side is played by the words that its CUDA builds use."""

import os
from datetime import timedelta

import pytest
import torch

from orchestrator.training import devices
from orchestrator.training.devices import DEVICES, UnusableDevice
from orchestrator.training.examples import to_device
from orchestrator.worker import debugging, failures
from orchestrator.worker.process_group import Member, Peer

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be"


def raising(text):
    def fail(*arguments, **options):
        raise RuntimeError(text)

    return fail


@pytest.fixture
def join():
    """Makes this process a group of one, until the test ends."""
    environment = dict(os.environ)

    def join(device, launches=False):
        return Member(0, 1, Peer("node", "127.0.0.1", ["3"]), DEVICES[device], lambda me: [me], launches)

    yield join
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def cpu_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices.Gpu, "backend", "gloo")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))


def test_a_build_for_the_cpu_is_named(join, cpu_build):
    with pytest.raises(UnusableDevice, match="build for the CPU only.*resources.accelerator: cpu"):
        join("gpu")


@pytest.mark.parametrize(
    ("torch_says", "cause"),
    [
        (TOO_OLD, r"driver is too old.*built for CUDA 13\.0.*driver 580.*cu126"),
        ("No CUDA GPUs are available", "no GPU with CUDA_VISIBLE_DEVICES=3, and says: No CUDA GPUs are available"),
    ],
)
def test_cuda_that_does_not_start_is_explained(join, cuda_build, monkeypatch, torch_says, cause):
    monkeypatch.setattr(torch.cuda, "init", raising(torch_says))
    with pytest.raises(UnusableDevice, match=cause):
        join("gpu")


def test_a_gpu_without_kernels_is_found_before_any_trial(join, cuda_build, monkeypatch):
    monkeypatch.setattr(torch, "ones", raising(NO_KERNEL))
    with pytest.raises(UnusableDevice, match=r"no kernels for the Tesla V100.*7\.0.*cu126"):
        join("gpu")


def test_a_gpu_that_is_full_for_now_does_not_count_as_unusable(join, cuda_build, monkeypatch):
    monkeypatch.setattr(torch, "ones", raising("CUDA error: out of memory"))
    with pytest.raises(RuntimeError, match="^CUDA error: out of memory"):
        join("gpu")


@pytest.mark.skipif(DEVICES["trainium"].available(), reason="torch_neuronx is installed")
def test_trainium_without_its_package_is_named(join):
    with pytest.raises(UnusableDevice, match="No module named 'torch_neuronx'"):
        join("trainium")


def test_a_script_gets_its_gpu_whatever_the_workers_torch_is(join, cpu_build):
    member = join("gpu", launches=True)
    assert (member.kind.name, member.device.type, os.environ["CUDA_VISIBLE_DEVICES"]) == ("gpu", "cpu", "3")


@pytest.mark.parametrize(("visible", "device"), [("1", "gpu"), ("", "cpu"), ("-1", "cpu")])
def test_debug_takes_a_gpu_for_auto_only_if_one_is_visible(tmp_path, monkeypatch, visible, device):
    (tmp_path / "nvidia1").touch()
    monkeypatch.setattr(devices, "NVIDIA_GPU_FILES", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setattr(devices.Trainium, "files", ())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert debugging._find_device("auto").name == device
    assert debugging._find_device("gpu").name == "gpu"


def test_the_store_waits_as_long_as_a_collective_call(join):
    join("cpu")
    assert torch.distributed.distributed_c10d._get_default_store().timeout == timedelta(minutes=30)


@pytest.mark.parametrize(
    ("text", "is_sticky"),
    [
        ("CUDA error: device-side assert triggered", True),
        ("CUDA driver error: an illegal memory access was encountered", True),
        ("Triton Error [CUDA]: an illegal memory access was encountered", True),
        ("Triton Error [HIP]: an illegal memory access was encountered", True),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_an_error_that_spoils_the_device_retires_the_worker(tmp_path, text, is_sticky):
    assert failures.explain(RuntimeError(text), tmp_path).group_broken == is_sticky


def test_windows_are_pinned_without_gaps(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # the real one keeps strides too
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: tensor)
    windows = torch.arange(10).view(2, 5)
    sent = to_device({"labels": windows[:, 1:]}, torch.device("cuda"))["labels"]
    assert sent.is_contiguous() and sent.tolist() == [[1, 2, 3, 4], [6, 7, 8, 9]]
