"""`sweep plan --probe` under the real command."""

TRAIN = """
def main(params):
    return {"loss": params["x"]}
"""


def test_a_probe_keeps_its_work_and_gives_an_estimate(project):
    project.function(TRAIN, space={"params.x": [1, 2, 3]}, resources={"price": 3600}, limits={"concurrency": 1})
    assert "--probe must be a time" in project.sweep("plan", "sweep.yaml", "--probe", "soon", status=2).err
    assert project.sweep("plan", "sweep.yaml", "limits.trials=2", "--probe", "10m", "--json").json["done"] == 2
    estimate = project.sweep("plan", "sweep.yaml", "--json").json["estimate"]
    assert 0 < estimate["cost"] < estimate["seconds"]
