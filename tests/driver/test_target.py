"""How the driver's loop holds trials back for `objective.target`, and lets them go again."""

import math

from orchestrator.core.messages import Action, AttemptEnded
from tests.support.scripted import PATIENCE, driving

KEYS = {"space": {"params.x": [0, 1, 2]}, "objective": {"minimize": "loss", "target": 1}}


def test_the_others_pause_at_the_target_and_go_on_when_its_trial_diverges(tmp_path):
    with driving(tmp_path, **KEYS) as cluster:
        lucky, other = cluster.take(), cluster.take()
        assert cluster.ask(lucky, 1, 0.5) == Action.CONTINUE
        assert cluster.notices.get(timeout=PATIENCE) == (other.attempt_id, Action.PAUSE)
        cluster.post(other, AttemptEnded(stopped=True))
        assert cluster.ask(lucky, 2, math.nan) == Action.STOP and cluster.assigned.empty()
        cluster.post(lucky, AttemptEnded(stopped=True))

        again, third = cluster.take(), cluster.take()
        assert again.id == other.id
        cluster.complete(again, 2)
        cluster.complete(third, 3)
        assert cluster.states() == ["diverged", "completed", "completed"]


def test_an_update_can_take_the_target_away_while_its_trial_finishes(tmp_path):
    with driving(tmp_path, nodes=({"CPU": 1},), **KEYS) as cluster:
        first = cluster.take()
        cluster.ask(first, 1, 0.5)
        cluster.update(objective={"minimize": "loss", "target": 0.1})
        cluster.post(first, AttemptEnded())
        cluster.complete(cluster.take(), 0.1)
        assert cluster.states() == ["completed", "completed"]
