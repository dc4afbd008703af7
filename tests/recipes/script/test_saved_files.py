"""Which of a program's files are a model, and which one it is given to resume from."""

import os
import pickle

import pytest

from orchestrator.recipes.capture.listing import list_files
from orchestrator.recipes.capture.taps.model_files import is_model
from orchestrator.recipes.script.checkpoints import weights_in
from orchestrator.recipes.script.resume_point import newest_checkpoint

LIGHTNING = "lightning_logs/version_{}/checkpoints/epoch={}-step=5.ckpt"


@pytest.mark.parametrize(
    ("files", "expected"),  # from the oldest to the newest
    [
        ([LIGHTNING.format(1, 10), LIGHTNING.format(0, 9), "lightning_logs/version_1/hparams.yaml"], 0),
        (["run/last-v1.ckpt", "run/last.ckpt", "run/epoch=3.ckpt"], 0),
        (["loss-0.9.ckpt", "loss-0.3.ckpt"], 1),
        (["a/epoch=1.ckpt/shard-0.pt"], "a/epoch=1.ckpt"),
        (["checkpoint-10/trainer_state.json", "checkpoint-9/trainer_state.json"], "checkpoint-10"),
        (["run/checkpoint-1/trainer_state.json", "run/checkpoint-2/model.safetensors"], "run/checkpoint-1"),
        (["checkpoint-4/trainer_state.json", "trainer_state.json", "model.safetensors"], "checkpoint-4"),
        (["model.safetensors", "random_states_0.pkl"], ""),
        (["train/weights/last.pt", "train/weights/best.pt"], 0),
        (["run/epoch_2/model.pt", "run/epoch_2/optimizer.pt"], "run/epoch_2"),
        (["state/model.pt", "state/optimizer.pt"], "state"),
        (["old.pt", "model.pt", "train.log"], 1),
        (["train.log"], ""),
    ],
)
def test_what_a_script_resumes_from(tmp_path, files, expected):
    for seconds, name in enumerate(files, 1):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (seconds, seconds))
    name = files[expected] if isinstance(expected, int) else expected
    assert newest_checkpoint(tmp_path, weights_in(list_files(tmp_path))) == tmp_path / name


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("xgb.json", b'{"learner":{"attributes":{}}}', True),
        ("gbm.txt", b"tree\nversion=v4\n", True),
        ("fit", b"CBM1", True),
        ("forest.pkl", b"\x80\x04\x95\x8c\x18sklearn.ensemble._forest", True),
        ("forest.joblib", b"x\x9c", True),
        ("best.pth", b"", True),
        ("curves.pkl", pickle.dumps([0.3]), False),
        ("vocab.json", b"{}", False),
        ("model_summary.txt", b"", False),
        ("predictions.pt", b"", False),
    ],
)
def test_models_among_outputs(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert is_model(str(tmp_path / name)) is expected
