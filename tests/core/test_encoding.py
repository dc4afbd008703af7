"""The code's names for fields may change, and the stored ones may not."""

import pytest

from orchestrator.core import snapshot
from orchestrator.core.encoding import decode, encode
from orchestrator.core.history import History
from orchestrator.core.records import Checkpoint, Definition, Refresh, StateChange


@pytest.mark.parametrize(
    ("record", "line"),
    [
        (Refresh(id="t", archived_sweep="old"), b'{"kind":"refresh","id":"t","aside":"old"}\n'),
        (
            Checkpoint(name="c", step=1, reports=1, resumable=True, id="t", reader_state={"a": 1}),
            b'{"kind":"checkpoint","name":"c","step":1,"reports":1,"resumable":true,"id":"t","bookmark":{"a":1}}\n',
        ),
        (StateChange(id="t", state="completed"), b'{"kind":"state","id":"t","state":"completed"}\n'),
    ],
)
def test_a_record_has_the_line_of_format_2(record, line):
    assert encode(record) == line
    assert decode(line) == record


def test_a_snapshot_has_the_names_of_format_2():
    history = History()
    history.apply(Definition("t", "t", None, 0, {}, {}, 0, {}, {}))
    history.apply(Refresh(id="t", archived_sweep="old"))
    history.apply(Checkpoint(name="c", step=1, reports=0, resumable=True, id="t", reader_state={"a": 1}))
    line = snapshot.trial_line(history.trials["t"])
    assert b'"asides":["old"],"old_bills":[[0.0,1,null]]' in line and b'"bookmark":{"a":1}' in line
    restored = snapshot.copy(history).trials["t"]
    assert (restored.archived_sweeps, restored.checkpoints["c"].reader_state) == (["old"], {"a": 1})
    assert restored.usage(price=None, ever=True).device_hours == 0
