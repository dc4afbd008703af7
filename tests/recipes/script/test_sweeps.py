"""Whole sweeps of scripts, through the command line."""

import json

TRAINER = """
    import torch
    from transformers import HfArgumentParser, Trainer, TrainingArguments


    class Line(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x, labels):
            return {"loss": (self.slope * x - labels).pow(2).mean()}


    [arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    rows = [{"x": x / 8, "labels": x / 4} for x in range(8)]
    Trainer(Line(), arguments, train_dataset=rows, eval_dataset=rows).train()
"""


def test_a_trainer_script_under_asha(project, scripts):
    scripts.write(
        TRAINER,
        command=["python", "train.py", "--output_dir={trial.folder}"],
        params={"learning_rate": 0.1, "num_train_epochs": 4, "eval_strategy": "epoch", "use_cpu": True},
        space={"params.learning_rate": [0.3, 0.0001]},
        objective={"minimize": "eval_loss"},
        scheduler="asha",
        limits={"concurrency": 1},
    )
    trials = project.run().by("params.learning_rate")
    assert [(trials[rate]["state"], trials[rate]["step"]) for rate in (0.3, 0.0001)] == [
        ("completed", 4),
        ("pruned", 1),
    ]


def test_several_workers(project, scripts):
    source = """
        import json, os, socket, sys, time
        rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if sys.argv[1] == "--fail=true":
            sys.exit(f"broke with {os.environ['TOKEN']}") if rank else time.sleep(600)
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        json.dump([os.environ[name] for name in names], open(f"rank-{rank}", "w"))
        open(f"{os.environ['SWEEP_TRIAL_CHECKPOINT']}/part-{rank}", "w").close()
        if rank == 0:
            socket.create_server(address).accept()
        while rank and socket.socket().connect_ex(address):
            time.sleep(0.05)
        for loss in [2, 1] if rank == 0 else [0, 0, 0]:
            print(f"loss={loss}")
    """
    project.env["TOKEN"] = "a-long-secret"
    scripts.write(
        source, space={"params.fail": [True, False]}, resources={"workers": 2, "env": {"TOKEN": "${env:TOKEN}"}}
    )
    trials = project.run("limits.concurrency=1").by("params.fail")
    assert (trials[False]["state"], trials[False]["score"], trials[False]["step"]) == ("completed", 1, 2)
    assert sorted(path.name for path in (project.folder / trials[False]["checkpoint"]).glob("part-*")) == [
        "part-0",
        "part-1",
    ]
    assert json.loads(project.lines("rank-1")[0]) == ["1", "1", "2", "2"]
    assert "rank 1 exited with status 1" in trials[True]["error"]
    [log] = project.folder.glob(f"runs/**/{trials[True]['id']}/logs/rank-1.log")
    assert "broke with ${env:TOKEN}" in log.read_text()
    assert "a-long-secret" not in log.read_text() + trials[True]["error"]


def test_from_a_wandb_file_to_a_result_in_two_commands(project):
    project.write(
        "wandb.yaml", "program: train.py\nmethod: grid\nmetric: {name: loss}\nparameters: {x: {min: 1, max: 2}}"
    )
    project.write("sweep.yaml", project.sweep("import", "wandb", "wandb.yaml").out)
    assert "no such file" in project.run(status=2).err
    project.write("train.py", "import wandb\nwandb.init()\nwandb.log({'loss': wandb.config.x ** 2})")
    assert [trial["score"] for trial in project.run("tracking=false").trials] == [1, 4]


def test_a_run_ends_with_the_verdict_of_the_results_and_crashes_give_no_winner(project):
    project.write(
        "train.py", "import sys\nprint('loss=' + sys.argv[2][-1], flush=True)\nsys.exit(sys.argv[2][-1] == '0')"
    )
    command = ["python", "train.py", "--seed={trial.seed}"]
    spec = {"recipe": "script", "command": command, "objective": {"minimize": "loss"}, "tracking": False}
    project.write("sweep.yaml", {**spec, "space": {"params.x": [0, 1, 2]}, "seeds": 2})
    out = project.sweep("run", "sweep.yaml").out
    assert out.strip() == project.sweep("results", "sweep.yaml").out.strip()
    assert "Means over seeds" in out and "Warning: 2 of 6 trials failed" in out
    crashed = project.run("params.x=0", status=1)
    assert crashed.json["best"] is None and crashed.trials[0]["score"] == 0
    project.sweep("results", "sweep.yaml", "params.x=0", status=1)
