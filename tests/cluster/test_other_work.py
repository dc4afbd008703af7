"""Reading Ray's own record of what is held and what waits."""

from ray.core.generated.autoscaler_pb2 import ClusterResourceState, NodeStatus

from orchestrator.cluster.other_work import OtherWork
from orchestrator.driver.shares.tenants import Want

SWEEP_JOB = "01000000"
OURS = "a" * 28 + SWEEP_JOB
THEIRS = "b" * 28 + "02000000"
ONE_CPU = (("CPU", 1),)


def state():
    in_groups = {f"CPU_group_{OURS}": 2, f"CPU_group_0_{OURS}": 2, f"CPU_group_{THEIRS}": 1}
    node = {"node_id": b"\x01", "total_resources": {"CPU": 4, "GPU": 1, **in_groups}, "available_resources": {"GPU": 1}}
    tasks = [({"CPU": 1}, 5), ({"CPU": 9}, 1), ({f"CPU_group_{THEIRS}": 1}, 3)]
    pair = [{"resources_bundle": {"CPU": 1}}] * 2
    return ClusterResourceState(
        node_states=[
            {**node, "status": NodeStatus.RUNNING},
            {**node, "node_id": b"\x02", "status": NodeStatus.DRAINING},
        ],
        pending_resource_requests=[{"request": {"resources_bundle": asked}, "count": count} for asked, count in tasks],
        pending_gang_resource_requests=[
            {"requests": pair, "details": f"{group}:{strategy}|PENDING"}
            for group, strategy in [(OURS, "PACK"), (THEIRS, "PACK"), (THEIRS, "STRICT_PACK")]
        ],
    )


def test_other_work_is_what_no_sweep_holds_and_what_could_be_placed():
    other_work = OtherWork()
    assert not other_work.look(state(), {SWEEP_JOB}).is_shared  # it may be a sweep's group that is being placed
    occupancy = other_work.look(state(), {SWEEP_JOB})
    assert occupancy.nodes == {"01": {"CPU": 4, "GPU": 1}}
    assert occupancy.held_by_other_work == {"01": {"CPU": 2}}
    assert set(occupancy.waiting_work) == {
        Want(gang=(ONE_CPU,), count=5),
        Want(gang=(ONE_CPU, ONE_CPU), count=1),
        Want(gang=((("CPU", 2),),), count=1),
    }
