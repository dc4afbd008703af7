import orchestrator
from tests.support import simulation


def test_a_plan_keeps_saying_what_was_done_when_it_was_made(tmp_path):
    spec = {"name": "sim", "recipe": "function", "function": f"{simulation.__file__}:main", "store": str(tmp_path)}
    spec |= {"space": {"params.x": [1, 2]}, "objective": {"minimize": "loss"}}
    before = orchestrator.plan(spec)
    simulation.Simulation(tmp_path, lambda params, step, state: {"loss": params["x"]}, steps=1).run(spec)
    assert (before.done, orchestrator.plan(spec).done) == (0, 2)
