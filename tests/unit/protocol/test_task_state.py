"""The table of a task's states, and the stored form of those states."""

from dataclasses import replace

import pytest

from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.group.roster import Roster, Task
from groupcomm.protocol.records import GroupRecord
from groupcomm.protocol.task_state import TRANSITIONS, Dismissal, TaskState


def test_every_state_has_a_row_and_keeps_its_stored_name():
    assert list(TRANSITIONS) == list(TaskState)
    assert list(TaskState) == ["waiting", "running", "retiring", "finished", "failed", "evicted"]


@pytest.mark.parametrize(
    ("state", "then"), [("waiting", "retiring"), ("retiring", "running"), ("evicted", "finished")]
)
def test_an_illegal_move_is_refused(state, then):
    task = Task(m.Member("w0", 1, m.Contact()), "session", TaskState(state))
    with pytest.raises(RuntimeError, match=f"cannot go from {state} to {then}"):
        task.move_to(TaskState(then))
    assert task.state == state


def test_a_stored_state_comes_back_as_it_was_and_an_unknown_one_is_refused():
    roster = Roster()
    task = roster.enqueue("session", m.Hello("g", "w0", m.Contact()))
    roster.end(task, Dismissal.RETIRED, "it retired", failed=False)
    record = GroupRecord("g", m.View(""), None, roster.records(), m.Leave(), 0, "")
    restored = Task.from_record(*codec.decode_record(codec.encode_record(record)).tasks)
    assert restored.state is TaskState.FINISHED and restored.dismissal is Dismissal.RETIRED
    damaged = replace(record, tasks=(replace(task.record(), state="asleep"),))
    with pytest.raises(codec.Garbled, match="unknown state 'asleep'"):
        codec.decode_record(codec.encode_record(damaged))
