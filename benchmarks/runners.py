"""The peers, each as a whole command: python benchmarks/runners.py PEER KIND TRIALS FOLDER. All log to MLflow."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import workloads

SLOTS = 2


def start_ray():
    """Kept on loopback, as ours is, and without the dashboard."""
    from orchestrator.cluster import head
    from orchestrator.cluster.embedded import LOOPBACK_ENV

    os.environ.update(LOOPBACK_ENV)
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    head.hide_home(Path(tempfile.mkdtemp()))
    import ray

    ray.init(address="local", num_cpus=SLOTS, include_dashboard=False, log_to_driver=False)


def tune(trainable, trials, folder, reuse):
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    callbacks = [MLflowLoggerCallback(f"sqlite:///{folder}/mlflow.db", experiment_name="bench")]
    tune.Tuner(
        trainable,
        param_space={"x": tune.grid_search([at / trials for at in range(trials)])},
        tune_config=tune.TuneConfig(reuse_actors=reuse, max_concurrent_trials=SLOTS),
        run_config=tune.RunConfig(storage_path=folder, verbose=0, callbacks=callbacks),
    ).fit()


def trainer_in_each_trial(kind, trials, folder):
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"
    start_ray()
    import ray.train
    import ray.tune

    def trainable(config):
        from ray.train.torch import TorchTrainer

        def loop():
            with tempfile.TemporaryDirectory() as empty:  # Train returns metrics only with a checkpoint
                ray.train.report(
                    {"loss": workloads.work(kind, config["x"])}, ray.train.Checkpoint.from_directory(empty)
                )

        run = ray.train.RunConfig(storage_path=folder, name=f"train-{config['x']}")
        ray.tune.report(
            TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=1), run_config=run).fit().metrics
        )

    tune(ray.tune.with_resources(trainable, {"memory": 1}), trials, folder, reuse=False)


def reused_actors(kind, trials, folder):
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    start_ray()
    tune(lambda config: {"loss": workloads.work(kind, config["x"])}, trials, folder, reuse=True)


def _plain_process(kind, trials, folder, experiment):
    import mlflow
    import optuna

    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")

    def objective(trial):
        with mlflow.start_run(experiment_id=experiment):
            mlflow.log_param("x", x := trial.suggest_float("x", 0, 1))
            mlflow.log_metric("loss", loss := workloads.work(kind, x))
        return loss

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(f"{folder}/journal"))
    sampler = optuna.samplers.RandomSampler()
    optuna.create_study(storage=storage, study_name="bench", sampler=sampler, load_if_exists=True).optimize(
        objective, trials
    )


def plain_processes(kind, trials, folder):
    import mlflow
    import optuna  # noqa: F401 (imported once, before the fork)

    experiment = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").create_experiment("bench")
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=_plain_process, args=(kind, trials // SLOTS, folder, experiment)) for _ in range(SLOTS)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    peer, kind, trials, folder = sys.argv[1:]
    if peer == "D":
        from orchestrator.core.platforms import keep_freed_memory

        keep_freed_memory()
    {"A": trainer_in_each_trial, "B": reused_actors}.get(peer, plain_processes)(kind, int(trials), folder)
