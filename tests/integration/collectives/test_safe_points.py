import signal
from collections import namedtuple

import numpy as np
import pytest

from groupcomm import (
    Changes,
    CollectiveMismatch,
    CollectiveTimeout,
    ConfigError,
    Evicted,
    GroupShutdown,
    GroupSpec,
    Job,
    OperatorSpec,
    Retired,
    RootLost,
    StateLost,
)
from groupcomm.protocol.driver.group import state as group_state
from tests.cluster import PATIENCE, caught, command, die, hear, tell, tell_warnings, until

Best = namedtuple("Best", ["step", "loss"])


class Model:
    def __init__(self, weights, on_export=None):
        self.weights, self.exports, self.on_export = weights, 0, on_export

    def state_dict(self):
        self.exports += 1
        if self.on_export:
            self.on_export()
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_a_newcomer_waits_for_a_safe_point_and_goes_last(each_transport):
    def member(group):
        assert group.update_topology() == Changes(1, ("w0", "w1"))
        assert not group.update_topology() and not group.topology_changes()
        tell()
        assert until(group.topology_changes).joined == ("a",)
        assert group.allreduce(1) == 2
        return newcomer(group)

    def newcomer(group):
        seen = group.update_topology(), group.allgather(group.task), bool(group.topology_changes())
        group.barrier()  # or a task that has ended would be a change to those that still look
        return seen

    workers = each_transport.start(2, member)
    workers[0].event(), workers[1].event()
    workers.append(each_transport.spawn("a", newcomer))
    assert [w.result() for w in workers] == [(Changes(2, ("a",)), ["w0", "w1", "a"], False)] * 3


def test_state_goes_from_rank_0_then_to_newcomers_and_moves_only_then(each_transport):
    def train(group):
        model = Model(np.full(100_000, float(group.task[1:]) + 5))
        state = {"step": 0, "model": model}
        while (state := group.sync(state, wait_for=3 if state["step"] == 4 else None))["step"] < 8:
            model.weights = model.weights + group.allreduce(1)
            state["step"] += 1
            if state["step"] == 4:
                tell()
        return state["model"] is model, set(model.weights.tolist()), model.exports

    workers = each_transport.start(2, train)
    workers[0].event()
    workers.append(each_transport.spawn("w7", train))
    assert [w.result() for w in workers] == [(True, {5 + 4 * 2 + 4 * 3}, n) for n in (2, 0, 0)]


def test_source_gives_that_tasks_state_to_all(cluster):
    def work(group):
        return (
            group.sync(group.task, source="w2"),
            group.sync(group.task),
            group.sync(group.task, source=1),
        )

    assert cluster.run(3, work) == [("w2", f"w{rank}", "w1") for rank in range(3)]


def test_state_survives_the_death_of_its_sender(each_transport):
    def member(group):
        group.sync(None)
        tell()
        return group.sync(Model("trained", die if group.rank == 0 else None), wait_for=3).weights

    workers = each_transport.start(2, member)
    workers[0].event()
    newcomer = each_transport.spawn("new", lambda g: (g.sync(Model("fresh")).weights, g.members))
    assert (workers[1].result(), newcomer.result()) == ("trained", ("trained", ("w1", "new")))


def test_when_the_last_holder_dies_the_newcomer_gets_state_lost(cluster):
    def holder(group):
        group.sync(None)
        tell()
        group.sync(Model("trained", die), wait_for=2)

    cluster.spawn("w0", holder).event()
    with pytest.raises(StateLost):
        cluster.spawn("new", lambda group: group.sync(Model("fresh"))).result()


@pytest.mark.parametrize(("dies", "error"), [(True, StateLost), (False, GroupShutdown)])
def test_those_waiting_learn_how_the_group_ended_and_a_later_join_founds_it_anew(
    cluster, dies, error
):
    last = cluster.spawn("w0", lambda group: (tell(), hear()))
    last.event()
    waiting = cluster.spawn("w1", lambda group: None)
    cluster.await_state("w1", "waiting")
    last.kill() if dies else last.say()
    with pytest.raises(error):
        waiting.result()
    with pytest.raises(error):
        cluster.spawn("w0", lambda group: None, {"GROUPCOMM_REPLACEMENT": "1"}).result()
    assert cluster.spawn("w2", lambda group: (group.members, group.version)).result() == (
        ("w2",),
        2,
    )


def test_the_only_holder_retires_as_its_replacement_joins(each_transport):
    def holder(group):
        group.sync("fresh")
        tell()
        until(group.topology_changes)
        group.retire()
        return caught(group.sync, "trained")

    old = each_transport.spawn("old", holder)
    old.event()
    new = each_transport.spawn("new", lambda group: (group.sync("fresh"), group.members))
    assert new.result() == ("trained", ("new",))
    assert isinstance(retired := old.result(), Retired) and retired.code == 0


@pytest.mark.parametrize("how", ["signal", "command"])
def test_a_task_retires_at_a_safe_point_with_no_call_lost(cluster, how):
    def work(group):
        signal.signal(signal.SIGTERM, lambda *_: group.retire())
        tell()
        while not (changes := group.update_topology()).left:
            assert group.allreduce(1, on_failure="raise") == 3
        return changes, group.allreduce(1, on_failure="raise")

    workers = cluster.start(3, work)
    workers[1].event()
    if how == "signal":
        workers[1].signal(signal.SIGTERM)
    else:
        assert command("retire", "w1", "--driver", cluster.address).returncode == 0
    assert workers[0].result() == workers[2].result() == (Changes(2, (), ("w1",)), 2)
    with pytest.raises(Retired):
        workers[1].result()


def test_a_newcomer_whose_first_call_is_not_sync_fails_alone(cluster):
    def member(group):
        group.sync(0)
        tell()
        return group.sync(1, wait_for=3), group.allreduce(1)

    workers = cluster.start(2, member)
    workers[0].event()
    with pytest.raises(ConfigError, match=r"sync\(\), so its first call cannot be allreduce"):
        cluster.spawn("new", lambda group: group.allreduce(1)).result()
    assert [worker.result() for worker in workers] == [(1, 2)] * 2


def test_wait_for_times_out_naming_who_did_not_come(cluster):
    def work(group):
        return caught(group.update_topology, wait_for=["w1", "w9"], timeout=0.3), group.allreduce(1)

    for error, count in cluster.run(2, work):
        assert isinstance(error, CollectiveTimeout) and (error.tasks, count) == (("w9",), 2)


def test_a_live_name_is_refused_and_a_dead_one_taken_over(cluster):
    cluster.embed_driver(heartbeat_timeout=1)

    def member(group):
        group.update_topology()
        tell()
        if group.task == "w1":
            hear()
        while not group.update_topology().joined:
            pass
        return group.allgather("old")

    first, second = cluster.start(2, member)
    second.event()
    with pytest.raises(ConfigError, match="already has a live task named 'w1'"):
        cluster.spawn("w1", lambda group: None).result()
    second.freeze()  # the driver has not seen it go
    again = cluster.spawn("w1", lambda group: group.allgather("new"))
    assert first.result() == again.result() == ["old", "new"]
    assert cluster.status()["tasks"]["w1"]["incarnation"] == 2
    second.thaw()
    second.say()
    assert isinstance(caught(second.result), Evicted)


def test_many_tasks_that_restart_at_once_rejoin_one_group(cluster):
    def founder(group):
        group.barrier()
        if group.rank:
            die()
        group.barrier()
        tell()
        group.update_topology(wait_for=10)
        return group.allgather(group.task)

    survivor, *_ = cluster.start(10, founder)
    survivor.event()
    again = [cluster.spawn(f"w{i}", lambda g: g.allgather(g.task)) for i in range(1, 10)]
    assert [w.result() for w in (survivor, *again)] == [[f"w{i}" for i in range(10)]] * 10


def test_many_tasks_at_once_make_one_group(cluster):
    def work(group):
        group.update_topology(wait_for=12)
        return group.allgather(group.task)

    workers = [cluster.spawn(f"w{i}", work, min_tasks=12) for i in reversed(range(12))]
    assert [worker.result() for worker in workers] == [[f"w{i}" for i in range(12)]] * 12


def test_the_others_wait_for_a_root_that_starts_last_and_say_so(cluster):
    operators = {"news": OperatorSpec("broadcast", "boss")}
    cluster.embed_driver(job=Job({"default": GroupSpec(2, operators)}))
    early = cluster.spawn("w0", lambda g: g.operator("news").receive(), before=tell_warnings)
    assert "1 of 2 tasks have joined (w0); waiting for the root boss" in early.event()
    cluster.spawn("boss", lambda group: group.operator("news").send("go"))
    assert early.result() == "go"


def test_send_and_recv_do_not_count_as_a_first_call(cluster):
    def work(group):
        if group.rank < 2:
            group.send(0, 1 - group.rank)
        return group.update_topology().joined, group.allreduce(1)

    assert cluster.run(3, work) == [(("w0", "w1", "w2"), 3)] * 3


def test_a_close_during_a_call_that_succeeds_is_not_lost(cluster):
    def work(group):
        model = Model(0)
        model.load_state_dict = lambda _: group.close()
        group.sync(model, source=0)
        return hear() if group.rank else group.allreduce(1)

    assert cluster.start(2, work)[0].result() == 1
    assert cluster.status()["tasks"]["w1"]["state"] == "finished"


def test_a_retried_sync_returns_the_state_that_came_in_the_one_that_raised(cluster, monkeypatch):
    def task(group):
        model = Model(0)
        state = {"model": model, "step": 0}
        if group.task == "new":
            model.load_state_dict = lambda _: hear()
            group._commit_state.answer_if_idle = lambda: None  # as if the load held the GIL
        else:
            state = group.sync(state) | {"step": 1000}
            tell()
            until(lambda: group.topology_changes().joined)
        if group.task == "w1":
            group.retire()
        assert isinstance(caught(group.sync, state, timeout=3), CollectiveTimeout)
        return group.sync(state)["step"], group.members

    workers = cluster.start(2, task)
    workers[0].event()
    monkeypatch.setattr(group_state, "ANSWER_SECONDS", PATIENCE)
    newcomer = cluster.spawn("new", task)
    state = cluster.driver._registry.groups["default"].membership
    until(lambda: getattr(state.repair, "overdue_at", None))  # its slow load made a call time out
    newcomer.say()
    assert newcomer.result() == workers[0].result() == (1000, ("w0", "new"))


@pytest.mark.parametrize("style", ["to the top", "hear from it first", "call again"])
def test_waiting_in_sync_for_a_lost_root_keeps_its_replacement_in_step(cluster, style):
    def task(group, doomed=False):
        step, heard = 0, []
        while (step := group.sync(step)) < 5:
            if doomed and step == 2:
                die()
            if group.task == "w0" and not (doomed or heard):
                group.send("ready", "w1")
            try:
                heard.append(group.broadcast(step, root="w0"))
            except RootLost:
                step = group.sync(step, wait_for=["w0"])
                if style == "hear from it first" and group.task == "w1":
                    assert group.recv("w0") == "ready"
                if style != "call again":
                    continue
                heard.append(group.broadcast(step, root="w0"))
            step += 1
        return heard

    survivors = [cluster.spawn(name, task, min_tasks=3) for name in ("w1", "w2")]
    cluster.spawn("w0", lambda group: task(group, doomed=True), min_tasks=3)
    cluster.await_state("w0", "failed")
    assert cluster.spawn("w0", task).result() == [2, 3, 4]
    assert [worker.result() for worker in survivors] == [[0, 1, 2, 3, 4]] * 2


def test_members_that_change_the_state_after_waiting_for_a_root_are_told(cluster):
    def member(group):
        step = group.sync(0)
        assert isinstance(caught(group.broadcast, root="root"), RootLost)
        tell()
        return caught(group.sync, group.sync(step, wait_for=["root"]) + 1)

    (waiting,) = cluster.start(1, member)
    waiting.event()
    root = cluster.spawn("root", lambda group: caught(group.broadcast, group.sync(0), root="root"))
    assert [type(worker.result()) for worker in (waiting, root)] == [CollectiveMismatch] * 2


def test_a_named_tuple_in_the_state_keeps_its_class(cluster):
    def task(group):
        return group.sync({"best": Best(group.rank, 0.5), "model": Model(0)})["best"].step

    assert cluster.run(2, task) == [0, 0]


def test_a_replacement_waits_for_the_name_of_a_task_that_is_retiring(cluster):
    def member(group):
        if group.task == "w1":
            group.retire()
        tell()
        hear()
        while not group.update_topology(wait_for=2).version > 2:
            pass
        return group.members

    workers = cluster.start(2, member)
    cluster.await_state("w1", "retiring")
    again = cluster.spawn("w1", lambda group: group.members, before=tell_warnings)
    assert "an earlier task named w1 may be alive" in again.event()
    workers[0].say(), workers[1].say()
    assert again.result() == ("w0", "w1")
