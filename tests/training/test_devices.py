"""For those who have the hardware: `make test-gpu` or `make test-trainium`. Only the last test needs Ray."""

import pytest
import torch

from tests.support.local import run_trial

devices = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("neuron", marks=pytest.mark.trainium)]
)
EXACT = {"train.precision": "fp32", "optimizer.name": "sgd", "optimizer.lr": 0.1}


@devices
@pytest.mark.parametrize("recipe", ["gpt", "classify"])
@pytest.mark.parametrize("options", [EXACT, {}, {"train.precision": "fp16"}, {"train.compile": True}], ids=str)
def test_the_device_agrees_with_the_cpu(tmp_path, request, device, recipe, options):
    spec = request.getfixturevalue(recipe)
    expected = run_trial(tmp_path, spec, {**options, "train.precision": "fp32", "train.compile": False}).logged(
        "train/loss"
    )
    found = run_trial(tmp_path, spec, options, device=device).logged("train/loss")
    assert found == pytest.approx(expected, abs=1e-3 if options is EXACT else 0.1)


@devices
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
def test_two_devices_agree_with_one_and_resume(tmp_path, gpt, device, strategy):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    options = {**EXACT, "train.strategy": strategy}
    paused = run_trial(tmp_path, gpt, options, workers=2, device=device, pause_at=2)
    resumed = run_trial(tmp_path, gpt, options, workers=2, device=device, resume=paused)
    assert resumed.metrics == pytest.approx(run_trial(tmp_path, gpt, EXACT, device=device).metrics, rel=1e-3)


@pytest.mark.gpu
def test_a_step_is_fused_and_never_waits_for_the_gpu(tmp_path, gpt):
    (tmp_path / "strict.py").write_text(
        "import torch, orchestrator\n"
        "class Strict(orchestrator.Callback):\n"
        "    def before_step(self, trainer): torch.cuda.set_sync_debug_mode('error' if trainer.step > 1 else 0)\n"
        "    def after_step(self, trainer): torch.cuda.set_sync_debug_mode(0); trainer.record('fused', trainer.optimizer.defaults['fused'])\n"
        "    def close(self, trainer): torch.cuda.set_sync_debug_mode(0)\n"
    )
    options = {"train.callbacks.strict.class": f"{tmp_path}/strict.py:Strict", "train.bookkeeping.async": False}
    assert run_trial(tmp_path, gpt, options, device="cuda").logged("fused")[6] == 1


@devices
def test_a_sweep_uses_the_device_and_frees_its_memory(folder, device):
    source = """
    import torch

    def main(params, trial):
        before = torch.cuda.memory_allocated() if trial.device.type == "cuda" else 0
        total = torch.ones(2**24, device=trial.device)
        torch.distributed.all_reduce(total)
        return {"loss": before, "accelerated": trial.device.type != "cpu"}
    """
    folder.function(source, space={"params.x": [1, 2, 3]}, limits={"concurrency": 1})
    assert [trial["metrics"] for trial in folder.run().trials] == [{"loss": 0, "accelerated": 1}] * 3
