import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import orchestrator
from orchestrator.core.errors import TrialError
from orchestrator.recipes.gpt import conversion, data, model, tokenizing
from orchestrator.recipes.gpt.config import Model
from tests.support import samples
from tests.support.local import run_trial
from tests.support.servers import ROOT

SIZES = {"111m": 111_050_496, "13b": 12_853_386_240, "70b": 64_861_528_064, "175b": 174_604_259_328}


@pytest.mark.parametrize("size", SIZES)
def test_parameter_counts(folder, size):
    planned = orchestrator.plan(ROOT / f"experiments/gpt_{size}.yaml")
    with torch.device("meta"):
        built = model.GPT(planned.details.listed[0].config.model, 50_257)
    assert sum(parameter.numel() for parameter in built.parameters()) == planned["parameters"] == SIZES[size]
    assert planned.warnings == []


def test_plan_warns_of_a_model_that_cannot_fit(folder):
    assert "will not fit" in orchestrator.plan(ROOT / "experiments/gpt_13b.yaml", ["train.strategy=ddp"]).warnings[0]


def test_initialisation():
    built = model.GPT(Model(depth=8, width=256, heads=4, context=8), 3000)
    model.initialize(built, seed=0)
    block = built.blocks[0]
    deviations = [layer.weight.std().item() for layer in (built.tokens, block.qkv, block.attention_out, block.mlp_out)]
    assert deviations == pytest.approx([0.02, 0.02, 0.005, 0.005], rel=0.03)
    assert (
        not block.qkv.bias.any()
        and block.mlp_norm.weight.eq(1).all()
        and not built.tokens.weight[0].equal(built.tokens.weight[1024])
    )


@pytest.mark.parametrize("shape", [{}, {"bias": False, "tie_embeddings": False}])
def test_plain_transformers_gives_the_same_logits(tmp_path, shape):
    spec = samples.gpt(tmp_path)
    spec["model"] |= {"init_std": 0.5, **shape}  # large, so that the tanh approximation would show
    outcome = run_trial(tmp_path, spec)
    theirs, tokenizer = (
        AutoModelForCausalLM.from_pretrained(outcome.weights),
        AutoTokenizer.from_pretrained(outcome.weights),
    )
    ours = model.GPT(Model(**spec["model"]), len(tokenizer))
    ours.load_state_dict(conversion.from_transformers(outcome.tensors(), list(ours.state_dict())))
    tokens = tokenizer("the object\nis", return_tensors="pt").input_ids
    assert tokenizer.decode(tokens[0]) == "the object\nis"
    torch.testing.assert_close(theirs(tokens).logits, ours(tokens), atol=1e-5, rtol=0)


def test_examples_overlap_by_one_token():
    tokens = data.TokenWindows([numpy.arange(12, dtype="uint16")], 4)
    assert len(tokens) == 2 and {key: x.tolist() for key, x in tokens.batch([1]).items()} == {
        "input_ids": [[4, 5, 6, 7]],
        "labels": [[5, 6, 7, 8]],
    }


def test_text_in_pieces_equals_a_file_of_its_tokens(tmp_path, hub_model, monkeypatch):
    monkeypatch.setattr(tokenizing, "CHARACTERS_PER_READ", 700)
    spec, name = samples.gpt(tmp_path), hub_model("EleutherAI/pythia-14m")
    options = {"data.tokenizer": name, "train.duration": 2}
    tokenizer = AutoTokenizer.from_pretrained(name)
    numpy.array([*tokenizer.encode((tmp_path / "text.txt").read_text()), tokenizer.eos_token_id], "uint16").tofile(
        tmp_path / "t.bin"
    )
    from_tokens = {**options, "data.train": str(tmp_path / "t.bin")}
    assert run_trial(tmp_path, spec, options).metrics == run_trial(tmp_path, spec, from_tokens).metrics
    with pytest.raises(TrialError, match="the vocabulary has 100"):
        run_trial(tmp_path, spec, {**from_tokens, "model.vocab_size": 100})


def test_a_sweep_prepares_its_data_once_and_continues_past_a_hard_stop(project, s3):
    from orchestrator.store.backends.factory import open_files

    spec = samples.gpt(project.folder)
    open_files(s3).upload({"data/train.txt": project.folder / "text.txt"})
    spec["data"] = {"path": f"{s3}/data", "tokenizer": "char"}
    project.write(
        "sweep.yaml",
        {
            **spec,
            "space": {"optimizer.lr": [0.01, 0.02]},
            "store": s3,
            "tracking": False,
            "cache.prepare_remotely": True,
        },
    )
    assert [trial["step"] for trial in project.run("train.hard_stop=4").trials] == [4, 4]
    continued = project.run().by("optimizer.lr")[0.01]
    assert continued["score"] == pytest.approx(
        run_trial(project.folder, samples.gpt(project.folder)).metrics["eval/loss"], abs=1e-6
    )
    history = orchestrator.results(f"{s3}/sweep").outcome.history
    assert [report.step for report in history.trials[continued["id"]].reports] == [3, 6]
    assert (history.trials[continued["id"]].trained, continued["shared"]["steps"]) == (2, 4)
    assert orchestrator.results(f"{s3}/sweep").logs(continued["id"], "train/loss")["step"].tolist() == [*range(1, 7)]
    assert len([name for name in open_files(s3).list(".cache") if name.endswith("train.bin")]) == 1
