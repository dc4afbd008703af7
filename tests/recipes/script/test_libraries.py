"""Scripts that give their metrics to real libraries. What needs a scheduler or a tracker is in ../test_sources.py."""

import pytest
from mlflow import MlflowClient

from orchestrator.core.records import Artifact, Params, Retraction, SeriesRead
from tests.support import programs

PARAMS = {"lr": 0.1234, "out": "{trial.folder}"}
CURVE = [(epoch, programs.loss(0.1234, epoch)) for epoch in (1, 2, 3, 4)]


def test_the_real_wandb_client(scripts):
    assert scripts.run(programs.WANDB + programs.AS_SCRIPT, params=PARAMS).curve() == CURVE


def test_autolog(scripts):
    name = "training_mean_absolute_error"
    driver = scripts.run(programs.AUTOLOG + programs.AS_SCRIPT, params={"lr": 1}, objective={"minimize": name})
    assert driver.curve(name) == [(0, pytest.approx(2 / 9))] and driver.of(Params)[0].values["alpha"] == "1.0"


def test_a_server_that_the_script_names_gets_its_metrics_too(scripts, folder):
    uri = f"sqlite:///{folder.folder}/own.db"
    naming = f"import mlflow, os; mlflow.set_tracking_uri(os.getenv('MLFLOW_TRACKING_URI', {uri!r}));"
    source = programs.MLFLOW.replace("import mlflow;", naming)
    assert scripts.run(source + programs.AS_SCRIPT, params=PARAMS).curve() == CURVE
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert run.data.metrics == {"loss": CURVE[-1][1]}


def test_two_sources_that_disagree_are_both_offered_and_the_spec_can_choose(scripts):
    log = "writer.add_scalar('loss', loss, epoch); print(f'loss={epoch}')"
    source = programs.loop("import tensorboardX; writer = tensorboardX.SummaryWriter(config['out'])", log)
    driver = scripts.run(source + programs.AS_SCRIPT, params=PARAMS)
    choice = driver.of(SeriesRead)[0].choices["loss"]
    assert not choice["evident"] and {row["name"] for row in choice["series"]} == {"loss", "tensorboard"}
    assert scripts.run(source + programs.AS_SCRIPT, params=PARAMS, metrics={"from": "tensorboard"}).curve() == CURVE


@pytest.mark.parametrize(
    ("printed", "evident"),
    [([1.0], "tensorboard"), ([2.25], "tensorboard"), ([2.5], ""), ([1.0, 5], "")],
    ids=["the-score", "the-last", "another-value", "a-curve"],
)
def test_what_is_printed_after_a_curve_is_its_rival_unless_it_repeats_it(scripts, printed, evident):
    driver = scripts.run(f"""
        import os, time, tensorboardX
        writer = tensorboardX.SummaryWriter(os.environ["SWEEP_TRIAL_FOLDER"])
        for step, loss in enumerate([3, 1.00001, 2.25], 1):
            writer.add_scalar("loss", loss, step)
        for loss in {printed}:
            print(f"Retrieved metric value! <loss={{loss}}>")
    """)
    assert driver.of(SeriesRead)[0].choices["loss"]["evident"] == evident
    if evident:
        assert driver.curve() == [(1, 3), (2, 1.00001), (3, 2.25)] and not driver.of(Retraction)


def test_lightnings_mlflow_logger_makes_no_store_beside_the_script(scripts, folder):
    source = "from lightning.pytorch.loggers import MLFlowLogger; MLFlowLogger().log_metrics({'loss': 0.5}, 1)"
    assert scripts.run(source).curve() == [(1, 0.5)] and not list(folder.folder.glob("ml*"))


def test_a_logged_model_keeps_its_name(scripts):
    driver = scripts.run("""
        import mlflow, sklearn.linear_model
        mlflow.sklearn.log_model(sklearn.linear_model.Ridge(), name="ridge", pip_requirements=[])
        mlflow.log_metric("loss", 1)
    """)
    assert {artifact.name.partition("/")[0] for artifact in driver.of(Artifact)} == {"ridge"}
