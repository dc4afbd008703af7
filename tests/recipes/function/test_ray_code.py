"""Functions that were written for Ray Tune and Ray Train."""

import pytest
import torch

from tests.support import programs

TUNE = """
    import pathlib, tempfile
    from ray import tune

    def main(config):
        saved = tune.get_checkpoint()
        first = int(pathlib.Path(saved.to_directory(), "epoch").read_text()) + 1 if saved else 1
        print(first, file=open("starts", "a"))
        for epoch in range(first, 10):
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "epoch").write_text(str(epoch))
                checkpoint = tune.Checkpoint.from_directory(folder) if epoch % config["every"] == 1 % config["every"] else None
                tune.report({"loss": config["x"] + 1 / epoch, "name": tune.get_context().get_trial_id()}, checkpoint=checkpoint)
"""
TRAIN = """
    import pathlib, tempfile, torch
    import ray.train, ray.train.collective

    def main(config):
        context, saved = ray.train.get_context(), ray.train.get_checkpoint()
        rank = context.get_world_rank()
        first = int(pathlib.Path(saved.path, f"rank-{rank}").read_text()) + 1 if saved else 1
        print(first, file=open("starts", "a"))
        x = ray.train.collective.broadcast_from_rank_zero(config["x"] + rank)
        for epoch in range(first, 10):
            torch.distributed.all_reduce(loss := torch.tensor(x + 1 / epoch, dtype=torch.float64))
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, f"rank-{rank}").write_text(str(epoch))
                ray.train.report({"loss": loss.item() / 2}, checkpoint=ray.train.Checkpoint.from_directory(folder))
"""
TUNE_LIGHTNING = f"""{programs.LIGHTNING_MODEL}
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

def main(config):
    options = dict(callbacks=[TuneReportCheckpointCallback()], enable_checkpointing=False, logger=False, accelerator="cpu")
    lightning.Trainer(max_epochs=4, **options).fit(Model(config["lr"]), rows(), rows())
"""
TRAIN_LIGHTNING = f"""{programs.LIGHTNING_MODEL}
from ray.train import lightning as rays

def main(config):
    options = dict(strategy=rays.RayDDPStrategy(), plugins=[rays.RayLightningEnvironment()], callbacks=[rays.RayTrainReportCallback()])
    trainer = lightning.Trainer(max_epochs=4, devices="auto", accelerator="cpu", enable_checkpointing=False, logger=False, **options)
    rays.prepare_trainer(trainer).fit(Model(config["lr"]), rows(), rows())
"""
TRAIN_TRANSFORMERS = f"""{programs.TRAINER_MODEL}
import torch, transformers
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

class Saved(transformers.TrainerCallback):
    def on_save(self, *arguments, **options):  # else Ray's callback on rank 1 copies what rank 0 is still writing
        torch.distributed.barrier()

def main(config):
    prepare_trainer(trainer(config, callbacks=[Saved(), RayTrainReportCallback()])).train()
"""
SEARCH = {"space": {"params.x": {"uniform": [0, 1]}}, "search": {"trials": 5}, "scheduler": "auto"}


@pytest.mark.parametrize(("source", "every", "workers"), [(TUNE, 1, 1), (TUNE, 4, 1), (TRAIN, 1, 2)], ids=str.split("tune tune-seldom train"))  # fmt: skip
def test_paused_trials_go_on_from_their_checkpoints(project, source, every, workers):
    project.function(source, params={"x": 0, "every": every}, resources={"workers": workers}, **SEARCH)
    trials = project.run("limits.concurrency=1").trials
    assert max(map(int, project.lines("starts"))) > 1 and (trials[0]["state"], trials[0]["step"]) == ("completed", 9)
    assert all(x["score"] == pytest.approx(x["params"]["params.x"] + 1 / x["step"]) for x in trials)
    if workers > 1:
        assert [x.read_text() for x in (project.folder / trials[0]["checkpoint"]).glob("rank-*")] == ["9", "9"]


@pytest.mark.parametrize(
    ("source", "objective", "workers"),
    [(TUNE_LIGHTNING, "loss", 1), (TRAIN_LIGHTNING, "loss", 2), (TRAIN_TRANSFORMERS, "eval_loss", 2)],
    ids=["tune-lightning", "train-lightning", "train-transformers"],
)
def test_rays_callbacks(project, source, objective, workers):
    project.function(
        source,
        params={"lr": 0.1, "out": "{trial.folder}"},
        space={"params.lr": [0.1, 0.001]},
        objective={"minimize": objective},
        resources={"workers": workers},
        scheduler="asha",
    )
    good, bad = project.run("limits.concurrency=1").trials
    assert (good["state"], good["step"], bad["state"], bad["step"]) == ("completed", 4, "pruned", 1)
    assert good["score"] == pytest.approx(programs.loss(0.1, 4))
    files = [x for x in (project.folder / good["checkpoint"]).rglob("*") if x.is_file()]
    if objective == "loss":
        assert torch.load(files[0])["state_dict"]["weight"].square().item() == pytest.approx(good["score"])
    else:
        assert "model.safetensors" in {file.name for file in files}


def test_rays_installed_tune_example_with_checkpoints(project):
    project.function(
        "",
        function="ray.tune.examples.custom_func_checkpointing:train_func",
        params={"width": 10, "height": 0, "steps": 100},
        space={"params.height": {"uniform": [-100, 100]}},
        search={"trials": 3},
        scheduler="auto",
        stop={"training_iteration": 6},
        objective={"minimize": "mean_loss"},
    )
    best = project.run().trials[0]
    assert (best["state"], best["step"]) == ("completed", 6)
    assert best["score"] == pytest.approx(1 / (0.1 + 10 * 5 / 100) + best["params"]["params.height"] * 0.1)
    assert (project.folder / best["checkpoint"] / "checkpoint.json").read_text() == '{"step": 5}'


def test_rays_installed_train_example_on_two_workers(project):
    project.function(
        "",
        function="ray.train.examples.pytorch.torch_linear_example:train_func",
        params={"lr": 0.01, "epochs": 2, "data_size": 64, "val_size": 16},
        space={"params.lr": [0.01, 1e-6]},
        resources={"workers": 2},
    )
    best, other = project.run("limits.concurrency=1").trials
    assert best["params"] == {"params.lr": 0.01} and best["score"] < other["score"] / 2
    assert set(torch.load(project.folder / best["checkpoint"] / "model.pt")) == {"module.weight", "module.bias"}


def test_a_function_that_never_asks_for_its_checkpoint_is_not_paused(project):
    search = SEARCH | {"search": {"trials": 8}}  # each of the first five takes the lead
    project.function(TUNE.replace("tune.get_checkpoint()", "None"), params={"x": 0, "every": 1}, **search)
    trials = project.run("limits.concurrency=1").trials
    assert project.lines("starts") == ["1"] * 8 and "pruned" in {trial["state"] for trial in trials}
    assert (project.folder / trials[0]["checkpoint"] / "epoch").read_text() == "9"


def test_a_function_that_pbt_resumes_draws_new_numbers(project):
    source = TUNE.replace("import pathlib,", "import pathlib, random,").replace('"name":', '"draw": note(), "name":')
    source += "\n    def note():\n        print(random.random(), file=open('draws', 'a'))"
    search = {"search": {"trials": 2}, "scheduler": {"name": "pbt", "every": 1}}
    project.function(source, params={"x": 0, "every": 1}, **SEARCH | search)
    project.run("limits.concurrency=1")
    assert len(project.lines("starts")) > 9 and len(set(project.lines("draws"))) >= 9


def test_a_trainable_class_is_refused(project):
    project.function("from ray import tune\nclass main(tune.Trainable): pass")
    assert "is a Trainable class" in project.run(status=1).trials[0]["error"]
