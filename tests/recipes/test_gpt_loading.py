"""`gpt` starts from exactly the weights that were saved, or refuses."""

import pytest

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.spec.loading import load
from tests.support.local import run_trial

pytestmark = pytest.mark.slow


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "text.txt").write_text("abcdefg hij " * 200)
    return {
        "name": "x",
        "recipe": "gpt",
        "data": {"train": str(tmp_path / "text.txt"), "tokenizer": "char"},
        "model": {"depth": 2, "width": 16, "heads": 2, "context": 16},
        "train": {"duration": 4, "hard_stop": 2, "batch_size": 2},
    }


@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_saved_weights_keep_their_score_or_the_conflict_is_named(tmp_path, spec, kind):
    trained = run_trial(tmp_path, spec)
    loading = {"train.load": {"path": str(getattr(trained, kind)), "trainer": False}, "train.duration": 0}
    assert run_trial(tmp_path, spec, loading).metrics["eval/loss"] == trained.metrics["eval/loss"]
    for key, value in {"model.heads": 4, "model.depth": 1}.items():
        with pytest.raises(SpecError, match=f"{key} is {value}, but .* was saved with 2"):
            load(spec, loading | {key: value})
    with pytest.raises((SpecError, TrialError), match="model.bias is [fF]alse"):
        run_trial(tmp_path, spec, loading | {"model.bias": False})
    (tmp_path / "other.txt").write_text("bcdefgh ijk " * 200)  # as many characters, with other ids
    with pytest.raises(TrialError, match="data.tokenizer gives its tokens other ids"):
        run_trial(tmp_path, spec, loading | {"data.train": str(tmp_path / "other.txt")})


@pytest.mark.parametrize(
    ("file", "cause"),
    [(None, "does not exist"), ("notes.txt", "holds no complete checkpoint"), ("pytorch_model.bin", "safetensors")],
)
def test_a_path_that_holds_nothing_is_refused_unless_the_spec_allows_that(tmp_path, spec, file, cause):
    folder = tmp_path / "earlier"
    if file:
        folder.mkdir()
        (folder / file).write_text("x")
    with pytest.raises(SpecError, match=f"train.load.path.*{cause}"):
        load(spec, {"train.load.path": str(folder)})
    [warning] = load(spec, {"train.load": {"path": str(folder), "strategy": "if_available"}}).warnings
    assert "starts fresh" in str(warning)
