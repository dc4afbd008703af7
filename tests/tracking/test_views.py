"""W&B and TensorBoard, each read back from the files that its own client wrote."""

import json
import math
import shutil
import struct

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from wandb.proto.wandb_internal_pb2 import Record

from orchestrator import api
from tests.support.simulation import Simulation

BLOCK = 32768  # a .wandb file is a LevelDB log
SPEC = {"space": {"params.x": [1, 2], "params.path": ["a/b"]}}


def curve(params, step, state):
    return {"loss": params["x"] / step, "_step": 1e300, "odd": math.nan}


def wandb_records(file):
    data, at, parts = file.read_bytes(), 7, b""
    while at < len(data):
        at += 0 if -at % BLOCK >= 7 or not at % BLOCK else -at % BLOCK
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_runs(folder):
    runs = {}
    for file in sorted(folder.glob("runs/sim/wandb/offline-run-*/*.wandb")):
        run = runs.setdefault(file.stem, {"config": {}, "summary": {}, "history": []})
        for record in wandb_records(file):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run |= {"name": record.run.display_name, "group": record.run.run_group, "project": record.run.project}
            elif kind in ("config", "summary"):
                run[kind] |= values(getattr(record, kind).update)
            elif kind == "history":
                run["history"].append(values(record.history.item))
    return sorted(runs.values(), key=lambda run: run["name"])


def values(items):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


def boards(folder):
    return [EventAccumulator(str(x)).Reload() for x in sorted(folder.glob("runs/sim/tensorboard/x=*"))]


def test_sync_fills_both_with_each_value_once_across_a_resume_and_again_when_they_are_gone(folder):
    simulation = Simulation(folder.folder / "runs", curve, steps=4, save_every=1, logs=True)
    views = ["tracking.enabled=false", "tracking.tensorboard=true", "tracking.wandb={project: p, mode: offline}"]

    def check():
        said = folder.sweep("sync", "runs/sim", *views)
        assert said.out.count("has all 2 trials") == 2 and not said.err
        for x, board, run in zip((1, 2), boards(folder.folder), wandb_runs(folder.folder), strict=True):
            for name, expected in {"loss": x, "lr": 1}.items():
                points = [(step, round(expected / step, 5)) for step in (1, 2, 3, 4)]
                assert [(y.step, round(y.value, 5)) for y in board.Scalars(name)] == points
                assert [(y["trial_step"], round(y[name], 5)) for y in run["history"] if name in y] == points
            start = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
            assert metadata.parse_session_start_info_plugin_data(start).hparams["params.x"].number_value == x
            assert board.Scalars("best/loss")[-1].value == x / 4
            assert (run["config"]["params.x"], run["group"], run["project"]) == (x, "sim", "p")
            assert run["name"].startswith(f"x={x} (") and run["summary"]["sweep/state"] == "completed"
            assert [y["best/loss"] for y in run["history"] if "best/loss" in y][-1] == x / 4

    simulation.run(SPEC, die_after=6)
    folder.sweep("sync", "runs/sim", *views)
    simulation.run(SPEC)
    check()
    for name in ("wandb", "tensorboard"):
        shutil.rmtree(folder.folder / "runs/sim" / name)
    check()
    assert not (folder.folder / "runs/mlflow.db").exists()


def test_a_missing_package_is_named_before_the_run(folder, monkeypatch):
    folder.function("def main(params): pass", tracking={"wandb": True})
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install wandb" in str(api.plan("sweep.yaml").details.spec.blockers[0])
