"""Code that gives its metrics to real libraries, as a script and as a function."""

import json

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

from tests.support import programs

GOOD, BAD = 0.1234, 0.001
HYDRA_APP = """
    import hydra

    @hydra.main(version_base="1.3", config_path="conf", config_name="config")
    def main(config):
        return config.opt.lr / 3 + config.depth

    if __name__ == "__main__":
        main()
"""
both = pytest.mark.parametrize("recipe", ["script", "function"])


def write(project, recipe, source, **spec):
    """The good trial runs first."""
    project.write("train.py", source)
    project.write("train.py", "\n".join(project.lines("train.py")) + programs.AS_SCRIPT * ("__main__" not in source))
    base = {"command": ["python", "train.py"]} if recipe == "script" else {"function": "train.py:main"}
    base |= {"recipe": recipe, "params": {"lr": GOOD, "out": "{trial.folder}"}, "space": {"params.lr": [GOOD, BAD]}}
    base |= {"objective": {"minimize": "loss"}, "scheduler": "asha", "limits": {"concurrency": 1}, "tracking": False}
    project.write("sweep.yaml", base | spec)


def check_curves(finished, precision=1e-12):
    good, bad = (finished.by("params.lr")[lr] for lr in (GOOD, BAD))
    assert (good["state"], good["step"], bad["state"], bad["step"]) == ("completed", 4, "pruned", 1)
    assert good["score"] == pytest.approx(programs.loss(GOOD, 4), rel=precision)
    assert [text for text in finished.json["warnings"] if "edge" not in text] == []


def exported(project, pattern):
    assert "unknown" not in project.sweep("export", "sweep.yaml", "--to", "best").err
    [file] = (project.folder / "best").glob(pattern)
    return file


def trial_runs(project):
    client = MlflowClient(f"sqlite:///{project.folder}/runs/mlflow.db")
    runs = client.search_runs([x.experiment_id for x in client.search_experiments()])
    return client, {run.data.tags["sweep.trial"]: run for run in runs if "sweep.trial" in run.data.tags}


@pytest.mark.parametrize(
    ("recipe", "library"), [("script", "TENSORBOARD"), ("function", "TENSORBOARD_X"), ("function", "WANDB")]
)
def test_logged_values_come_at_full_precision_and_in_time_for_a_scheduler(project, recipe, library):
    write(project, recipe, getattr(programs, library))
    check_curves(project.run())


@both
def test_mlflow_metrics_params_and_artifacts_land_in_the_trials_run(project, recipe):
    write(project, recipe, programs.MLFLOW, tracking={})
    check_curves(finished := project.run())
    client, runs = trial_runs(project)
    run = runs[finished.trials[0]["id"]]
    assert (run.data.params["seed"], run.data.params["logged/seed"]) == ("0", "42")
    assert run.data.params["optimizer"] == "sgd" and len(client.get_metric_history(run.info.run_id, "loss")) == 4
    assert [x.path for x in client.list_artifacts(run.info.run_id, "notes")] == ["notes/a.txt"]
    assert not {"mlflow.db", "mlruns"} & {path.name for path in project.folder.iterdir()}


def test_autolog(project):
    write(project, "function", programs.AUTOLOG, objective={"minimize": "training_mean_absolute_error"}, scheduler=None)
    scores = {lr: trial["score"] for lr, trial in project.run().by("params.lr").items()}
    assert scores == pytest.approx({lr: 2 / 3 * lr / (2 + lr) for lr in (GOOD, BAD)})


@both
def test_lightning_with_the_weights_of_the_score(project, recipe):
    write(project, recipe, programs.LIGHTNING)
    check_curves(finished := project.run(), 1e-6)
    weight = torch.load(exported(project, "*.ckpt"))["state_dict"]["weight"]
    assert weight.square().item() == finished.trials[0]["score"]


@both
def test_the_trainer_with_the_weights_of_the_score(project, recipe):
    write(project, recipe, programs.TRAINER, objective={"minimize": "eval_loss"}, metrics={"from": "trainer"})
    check_curves(finished := project.run(), 1e-6)
    weight = load_file(exported(project, "model.safetensors"))["weight"]
    assert weight.square().item() == finished.trials[0]["score"]
    assert json.loads((project.folder / "best/provenance.json").read_text())["weights"]["step"] == 4


@both
def test_a_hydra_app_is_scored_by_what_it_returns(project, recipe):
    project.write("conf/config.yaml", {"opt": {"lr": 1}, "depth": 2})
    write(project, recipe, HYDRA_APP, params={"opt": {"lr": 1}}, space={"params.opt.lr": [0.1, 0.2]})
    own = ["arguments=hydra", "command=[python, train.py, 'hydra.run.dir={trial.folder}']"] * (recipe == "script")
    assert [trial["score"] for trial in project.run(*own).trials] == [0.1 / 3 + 2, 0.2 / 3 + 2]
    assert not (project.folder / "outputs").exists()


def test_a_library_on_one_of_several_workers_stops_them_all(project):
    log = "torch.distributed.barrier(); writer and writer.add_scalar('loss', loss, epoch)"
    setup = "import tensorboardX, torch; writer = not torch.distributed.get_rank() and tensorboardX.SummaryWriter(config['out'])"
    write(project, "function", programs.loop(setup, log), resources={"workers": 2})
    check_curves(project.run())


def test_a_functions_own_reports_come_before_a_librarys(project):
    source = """
        import tensorboardX

        def main(params, trial):
            writer = tensorboardX.SummaryWriter(str(trial.folder))
            for step in (1, 2):
                writer.add_scalar("loss", 0.001, step)
                writer.add_scalar("lr", 0.5, step)
                trial.report({"loss": 3 - step})
            writer.close()
    """
    project.function(source)
    assert [(trial["score"], trial["step"]) for trial in project.run().trials] == [(1, 2)]


def test_a_sweep_that_never_sees_its_objective_gives_up_after_two_trials(project):
    source = programs.loop("pass", "print(f'Validation loss was {loss}')")
    write(project, "script", source, objective={"minimize": "val_loss"}, space={"params.lr": {"range": [1, 9]}})
    finished = project.run(status=1)
    assert [trial["state"] for trial in finished.trials] == ["failed"] * 2
    assert "Validation loss was" in finished.err and "metrics.patterns" in finished.err


SAVES_BESIDE_ITSELF = """
    import sys, time, torch
    lr, model = float(sys.argv[1].partition("=")[2]), torch.nn.Linear(1, 1)
    torch.save(torch.zeros(3), "cache.pt")
    for epoch, loss in enumerate([3, 1, 2, LAST], 1):
        time.sleep(0.6)
        model.bias.data[:] = lr + loss
        print(f"loss={lr + loss}")
        SAVE
"""


@pytest.mark.parametrize(
    ("save", "last", "file"),
    [
        ("torch.save({'net': model.state_dict()}, f'epoch-{epoch}.pt')", 4, "epoch-2.pt"),
        ("epoch == 4 and torch.save({'net': model.state_dict()}, open('model.pt', 'wb'))", 0, "model.pt"),
    ],
    ids=["each-epoch", "at-the-end"],
)
def test_weights_saved_to_a_path_that_all_trials_share(project, save, last, file):
    project.write("train.py", SAVES_BESIDE_ITSELF.replace("SAVE", save).replace("LAST", str(last)))
    spec = {"recipe": "script", "command": ["python", "train.py"], "space": {"params.lr": [0.25, 0.5]}}
    project.write("sweep.yaml", spec | {"objective": {"minimize": "loss"}, "tracking": False})
    finished = project.run("limits.concurrency=1")
    assert any("overwrite each other's" in text for text in finished.json["warnings"])
    assert (found := exported(project, "*.pt")).name == file
    assert torch.load(found)["net"]["bias"].item() == finished.trials[0]["score"] == 0.25 + min(last, 1)


@pytest.mark.parametrize("order", [[2, 0], [0, 2]])
def test_a_trial_without_an_evaluation_is_not_scored_by_its_training(project, order):
    source = "import sys; print('train loss: 0.1'); print('val loss: 0.5\\n' * int(sys.argv[1][-1]))  # __main__"
    write(project, "script", source, params={}, space={"params.n": order}, scheduler="none")
    finished = project.run()
    assert finished.by("params.n")[0]["state"] == "failed" and finished.trials[0]["score"] == 0.5
    assert "only in the series train-loss" in finished.by("params.n")[0]["error"]


def test_a_returned_value_that_is_not_on_the_logged_curve_gets_a_warning(project):
    source = "import tensorboardX\ndef main(config):\n    tensorboardX.SummaryWriter(config['out']).add_scalar('loss', 3)\n    return 0.5"
    write(project, "function", source)
    assert "`metrics.from: tensorboard`" in " ".join(project.run().json["warnings"])


def test_a_trainer_that_can_be_paused_exports_only_the_checkpoint_of_its_score(project):
    spec = {"params": {"lr": GOOD, "out": "{trial.checkpoint}"}, "space": {}, "metrics": {"from": "trainer"}}
    write(project, "script", programs.TRAINER, objective={"minimize": "eval_loss"}, **spec)
    score = project.run().trials[0]["score"]
    assert load_file(exported(project, "**/model.safetensors"))["weight"].square().item() == score
