"""A chain under the real command."""

from tests.cluster.test_tune import CALLBACKS, NOTES
from tests.support.servers import wait_for

TRAIN = """
import os, pathlib, time

def main(params, trial):
    with open("calls", "a") as file:
        print(params["stage"], params["x"], os.getpid(), file=file)
    while params["x"] == 20 and not os.path.exists("go"):
        time.sleep(0.05)
    trial.report({"loss": params["x"]})
"""


def test_a_chain_killed_in_its_second_stage_goes_on_there(project):
    first = {"params": {"stage": "first", "x": 0}, "space": {"params.x": [2, 3, 4]}, "limits.concurrency": 1}
    project.write("callbacks.py", CALLBACKS)
    project.function(TRAIN, **first, tune={"callbacks": [NOTES]})
    x = ["${best:first,params.x}", "${calc:${best:first,params.x} * 10}"]
    second = {"needs": {"first": "sweep.yaml"}, "params.stage": "second", "space": {"params.x": x}}
    project.write("second.yaml", {"extends": "sweep.yaml", **second})
    child = project.start("run", "second.yaml")
    wait_for(lambda: len(project.lines("calls")) == 5, "the last trial to start")
    wait_for(lambda: sum('"complete"' in line for line in project.lines("notes")) == 4, "Tune to follow both stages")
    child.kill()
    said = child.communicate()[1]
    assert 0 < said.index("is at the lower edge") < said.index("Sweep second:")
    assert len({line.split()[2] for line in project.lines("calls")}) == 1  # one warm worker
    project.write("go", "")
    again = project.sweep("run", "second.yaml", "--json")
    assert [line.split()[:2] for line in project.lines("calls")[5:]] == [["second", "20"]]
    assert again.json["name"] == "second" and [trial["score"] for trial in again.trials] == [2, 20]
