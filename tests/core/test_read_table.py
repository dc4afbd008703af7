"""The table of reads keeps each once, and gives every trial back exactly its own."""

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core import snapshot
from orchestrator.core.encoding import decode, encode
from orchestrator.core.history import History
from orchestrator.core.reads import LOST, Read, merge_ranges
from orchestrator.core.records import Definition, Used
from orchestrator.outcomes.changed_inputs import _without, has_row

NUMBERS = st.lists(st.integers(0, 30))


def ranges_of(numbers):
    return merge_ranges([number, number + 1] for number in numbers)


def use(history, trial_id, numbers):
    history.apply(Definition(trial_id, trial_id, None, 0, {}, {}, 0, {}, {}))
    new, rows = history.reads.number(Read("file", str(number)) for number in numbers)
    return Used(id=trial_id, rows=rows, first_new=len(history.reads.rows), new=new)


@given(st.lists(st.tuples(st.sampled_from("abc"), NUMBERS)))
def test_each_trial_gets_its_own_reads_back_from_records_and_from_a_snapshot(batches):
    history = History()
    expected = {}
    for trial_id, numbers in batches:
        history.apply(decode(encode(use(history, trial_id, numbers))))
        expected.setdefault(trial_id, set()).update(numbers)
    assert len(history.reads.rows) == len(set().union(*expected.values()))
    for restored in (history, snapshot.copy(history)):
        for trial_id, numbers in expected.items():
            reads = restored.reads.select(restored.trials[trial_id].reads)
            assert sorted(int(read.name) for read in reads) == sorted(numbers)


@given(NUMBERS, NUMBERS)
def test_ranges_behave_as_sets_do(numbers, excluded):
    assert {number for number in range(32) if has_row(ranges_of(numbers), number)} == set(numbers)
    left = [
        number for start, stop in _without(ranges_of(numbers), ranges_of(excluded)) for number in range(start, stop)
    ]
    assert left == sorted(set(numbers) - set(excluded))


def test_the_rows_of_a_lost_record_are_never_taken_for_other_reads():
    whole = History()
    records = []
    for trial_id, numbers in (("a", [1]), ("b", [1, 2])):
        records.append(use(whole, trial_id, numbers))
        whole.apply(records[-1])
    damaged = History()
    use(damaged, "b", [])
    damaged.apply(records[1])
    assert list(damaged.reads.select(damaged.trials["b"].reads)) == [LOST, Read("file", "2")]
