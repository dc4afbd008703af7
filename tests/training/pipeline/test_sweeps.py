import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.local import run_trial
from tests.training.test_layouts import assert_same

ROOT = Path(__file__).parents[3]


def test_the_example_plans_three_allocations(folder):
    plan = folder.sweep("plan", ROOT / "sweeps/mnli_pipeline.yaml", "--json")
    assert list(plan.by("pipeline.allocation")) == ["even", "dynamic", "optimal"]
    assert len({trial["id"] for trial in plan.trials}) == 3


def test_plan_finds_the_mistakes(folder, classify):
    (folder.folder / "bert/config.json").write_text('{"model_type": "gpt2"}')
    folder.write("sweep.yaml", classify | {"resources": {"workers": 2}, "pipeline": {"devices": [{"slowdown": 2}]}})
    errors = folder.sweep("plan", "sweep.yaml", "train.strategy=pipeline", status=2).err
    assert "pipeline.devices lists 1, but resources.workers is 2" in errors
    assert "cannot cut a gpt2 model" in errors


def test_a_sweep_of_allocations_reaches_mlflow(project, gpt):
    from mlflow import MlflowClient

    gpt["train"]["strategy"] = "pipeline"
    gpt |= {"resources": {"workers": 2}, "limits": {"concurrency": 1}}
    gpt |= {"pipeline": {"devices": [{"name": "a <slow> one", "slowdown": 2}, {}], "profile": {"iterations": 1}}}
    project.write("sweep.yaml", gpt | {"space": {"pipeline.allocation": ["even", "optimal"]}})
    trials = project.run().by("pipeline.allocation")
    assert trials["even"]["score"] == pytest.approx(trials["optimal"]["score"], abs=1e-4)
    client = MlflowClient(f"sqlite:///{project.folder}/runs/mlflow.db")
    metrics = {name: client.get_run(trial["mlflow_run_id"]).data.metrics for name, trial in trials.items()}
    assert sorted(found["pipeline/profiles_reused"] for found in metrics.values()) == [0, 1]
    assert len({found["pipeline/device_1/block_seconds"] for found in metrics.values()}) == 1
    assert {"pipeline/stage_1/backward_seconds", "pipeline/predicted_step_seconds"} <= set(metrics["even"])
    files = Path(client.download_artifacts(trials["even"]["mlflow_run_id"], "", str(project.folder)))
    plan = json.loads((files / "pipeline.json").read_text())
    assert [stage["layers"][-1] for stage in plan["stages"]] == ["projection 0", "head"]
    picture = "".join(ElementTree.parse(files / "pipeline.svg").getroot().itertext())
    assert "a <slow> one" in picture and "attention 1" in picture


def test_pretrained_bert_on_real_pairs_equals_one_worker(tmp_path, real_data, hub_model):
    spec = {"extends": str(ROOT / "experiments/mnli_bert.yaml")}
    options = {"data.path": str(real_data / "data/mnli"), "data.validation": "validation", "data.sample": 0.02}
    options |= {"model.name": hub_model("google/bert_uncased_L-2_H-128_A-2"), "train.eval_every": "100%"}
    options |= {f"model.overrides.{name}_dropout_prob": 0.0 for name in ("hidden", "attention_probs")}
    options |= {"train.duration": 3, "train.batch_size": 8, "optimizer.name": "sgd", "optimizer.lr": 0.05}
    layout = {"train.strategy": "pipeline", "pipeline.allocation": "even", "pipeline.profile.iterations": 1}
    assert_same(run_trial(tmp_path, spec, options | layout, workers=2), run_trial(tmp_path, spec, options))
