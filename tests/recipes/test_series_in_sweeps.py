"""Whole sweeps of programs that give their objective in several series."""

import json

import pytest

TWO_KINDS = """
    import os, sys, time
    x = float(sys.argv[1].partition("=")[2])
    with open(os.environ["SWEEP_TRIAL_FOLDER"] + "/../../../../started", "a") as file:
        file.write(f"{x}\\n")
    for epoch in (1, 2):
        print(f"epoch {epoch} fit loss={x / epoch}")
        print(f"epoch {epoch} holdout loss={5 - x + 1 / epoch} size={epoch * 10}")
    time.sleep(0.5 * (x == 2))
    with open(os.environ["SWEEP_TRIAL_CHECKPOINT"] + "/model.pt", "w") as file:
        file.write(str(x))
"""


def script(project, source, **spec):
    project.write("train.py", source)
    base = {"recipe": "script", "command": ["python", "train.py"], "objective": {"minimize": "loss"}, "tracking": False}
    project.write("sweep.yaml", base | spec)


def test_an_unclear_series_stops_the_sweep_and_the_pick_trains_nothing_again(project):
    script(project, TWO_KINDS, space={"params.x": [1, 2, 3]}, limits={"concurrency": 2})
    for overrides in ([], [], ["objective.series=holdout"]):  # nor does a plain rerun, or a misspelt name
        stopped = project.run(*overrides, status=1)
        assert stopped.json["best"] is None
        assert "objective.series=epoch-fit-loss" in stopped.err and "epoch 1 holdout loss=" in stopped.err
    assert "3.0" not in project.lines("runs/started")

    for series, scores in [("epoch-holdout-loss", [2.5, 3.5, 4.5]), ("epoch-fit-loss", [0.5, 1, 1.5])]:
        finished = project.run(f"objective.series={series}")
        assert [trial["score"] for trial in finished.trials] == scores
        assert sorted(project.lines("runs/started")) == ["1.0", "2.0", "3.0"]
    project.sweep("export", "sweep.yaml", "objective.series=epoch-fit-loss", "--to", "best")
    assert project.lines("best/model.pt") == ["1.0"]
    assert project.sweep("results", "sweep.yaml", "--json", status=None).json["best"] is None


def test_the_series_are_read_again_from_s3(project, s3):
    source = "print('a loss=1 b loss=2 size=7')"
    script(project, source, store=s3)
    project.run(status=1)
    finished = project.run("objective.series=b-loss")
    assert finished.trials[0]["metrics"] == {"loss": 2, "size": 7} and finished.trials[0]["attempts"] == 1


def test_debug_shows_the_same_table(folder):
    script(folder, "print('a loss=1 b loss=2')")
    assert "objective.series=b-loss" in folder.sweep("debug", "sweep.yaml", status=1).err
    assert "loss = 2 (from b-loss)" in folder.sweep("debug", "sweep.yaml", "objective.series=b-loss").out


def test_a_sample_line_keeps_no_secret(project):
    project.env["MY_TOKEN"] = "hunterhunterhunter"
    source = "import os; print('a', os.environ['KEY'], 'loss=1'); print('b loss=2')"
    script(project, source, resources={"env": {"KEY": "${env:MY_TOKEN}"}})
    stopped = project.run(status=1)
    stored = b"".join(path.read_bytes() for path in (project.folder / "runs").rglob("*") if path.is_file())
    assert "objective.series=b-loss" in stopped.err and "hunterhunter" not in stopped.err + stored.decode(
        errors="replace"
    )


FOLDS = """
    FOLDS = {"steady": [0.80, 0.81, 0.79], "erratic": [0.95, 0.55, 0.60], "lucky": [0.1, 0.99, 0.1]}

    def main(params, trial):
        scores = FOLDS[params["model"]]
        for score in scores:
            trial.report({"auc": score})
        CLOSE(sum(scores) / 3)
"""


@pytest.mark.parametrize(
    "close", ["return ", "(lambda mean: trial.report({'auc': mean}))"], ids=["returned", "reported"]
)
def test_a_functions_folds_are_scored_by_their_mean(project, close):
    space = {"params.model": ["erratic", "lucky", "steady"]}
    project.function(FOLDS.replace("CLOSE", close), space=space, params={"model": ""}, objective={"maximize": "auc"})
    assert [trial["score"] for trial in project.run().trials] == pytest.approx([0.8, 0.7, 1.19 / 3])


EPOCHS_IN_FOLDS = """
    def main(params, trial):
        for fold, curve in enumerate([[0.9, 0.1, 0.3], [0.8, 0.7]]):
            for loss in curve:
                trial.report({"loss": loss + params["x"], "fold": fold})
"""


def test_named_folds_are_scored_by_what_is_returned(project):
    project.function(EPOCHS_IN_FOLDS + "        return 0.45", params={"x": 0})
    assert project.run().trials[0]["score"] == 0.45


def test_named_folds_without_a_result_stop_the_sweep_and_their_mean_can_be_picked(project):
    project.function(EPOCHS_IN_FOLDS, params={"x": 0}, space={"params.x": [0, 1]}, limits={"concurrency": 1})
    assert "objective.series=folds.mean" in project.run(status=1).err
    trials = project.run("objective.series=folds.mean").trials
    assert [(trial["score"], trial["attempts"]) for trial in trials] == [(pytest.approx(0.4), 1), (1.4, 1)]


@pytest.mark.parametrize(("returned", "score"), [("0", 1), ("2.5", 1), ("6.5 / 3", 6.5 / 3), ("0.0", 0)], ids=["status", "last", "mean", "zero"])  # fmt: skip
def test_a_logged_curve_counts_unless_the_function_returns_another_score(project, returned, score):
    project.function(f"""
        import tensorboardX

        def main(config):
            with tensorboardX.SummaryWriter(config["out"]) as writer:
                for step, loss in enumerate([3, 1, 2.5], 1):
                    writer.add_scalar("loss", loss, step)
            return {returned}
    """, params={"out": "{trial.folder}"})  # fmt: skip
    assert project.run().trials[0]["score"] == pytest.approx(score)


def test_a_fold_cannot_win_for_a_trial_that_a_scheduler_has_stopped(project):
    source = """
        import sys, time
        x = int(sys.argv[1][-1])
        folds = [[0.7, 0.5, 0.6, 0.5], [0.8, 0.1, 0.9, 0.9]][x]
        for loss in folds:
            print(f"score: loss={loss}", flush=True)
            time.sleep(0.1)
        print(f"mean loss={sum(folds) / 4}")
    """
    script(project, source, space={"params.x": [0, 1]}, scheduler="asha", limits={"concurrency": 1})
    assert [trial["score"] for trial in project.run().trials] == pytest.approx([0.575, 0.675])


def test_the_trainers_test_and_its_closing_evaluation_do_not_select(project):
    source = """
        import sys, torch
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.zeros(()))

            def forward(self, labels):
                return {"loss": -self.w if self.training else (self.w - 2) ** 2 + labels.mean(), "logits": labels}

        steps = {"num_train_epochs": 3, "learning_rate": 1, "optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
        saves = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        arguments = TrainingArguments(sys.argv[1], **steps, **saves, report_to="none", use_cpu=True)
        trainer = Trainer(Model(), arguments, train_dataset=[{"labels": 0.0}], eval_dataset=[{"labels": 1.23456}])
        trainer.train()
        trainer.log_metrics("eval", trainer.evaluate())
        trainer.log_metrics("eval", trainer.evaluate([{"labels": 0.01}]))
    """
    script(project, source, command=["python", "train.py", "{trial.folder}"], objective={"minimize": "eval_loss"})
    [trial] = project.run().trials
    assert (trial["score"], trial["step"]) == (1.235, 2)
    project.sweep("export", "sweep.yaml", "--to", "best")
    assert json.loads((project.folder / "best/provenance.json").read_text())["weights"]["step"] == 2
