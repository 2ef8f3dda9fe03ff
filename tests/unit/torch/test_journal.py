"""A run's journal, on a clock that the test moves."""

import itertools
import json
import math
import tracemalloc
from types import SimpleNamespace

import pytest

from groupcomm import Job
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.registry import Registry
from groupcomm.protocol.run_report import IncidentKind
from groupcomm.torch.training import journal as journals
from groupcomm.transport.control.commands import read_answer


class Run:
    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(journals, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.journal = journals.Journal()

    def make(self, *steps, loss=1.0, seconds=1.0):
        for step in steps:
            self.journal.begin_attempt()
            self.now += seconds
            self.journal.commit(step, loss)

    def fail(self, seconds):
        self.journal.begin_attempt()
        self.now += seconds
        self.journal.waste_attempt()

    def prepare(self, seconds, *gone, back_to=None, waited=0.0):
        self.journal.begin_preparing()
        for each in gone:
            self.journal.note_departure(each, is_newcomer=False, waited=waited)
        self.now += seconds
        if back_to is not None:
            self.journal.go_on_from(back_to)
        self.journal.end_preparing()

    def costs(self):
        return [(i.kind, i.step, i.seconds, i.steps) for i in self.journal.report().incidents]


@pytest.fixture
def run(monkeypatch):
    return Run(monkeypatch)


def death(task):
    return m.Departure(task, "it died", False, "evicted", failed=True)


def test_a_loss_costs_the_failed_attempt_the_rebuild_and_the_replay_but_no_evaluation(run):
    run.journal.steps = 20
    run.make(*range(1, 8))
    run.now += 30  # an evaluation
    run.fail(0.5)
    run.prepare(2, death("w1"), back_to=4)
    run.make(5, 6)
    assert run.costs() == [("death", 7, 4.5, 3)] and run.journal.report().step == 6
    run.make(7, 8, 9, seconds=2)
    run.prepare(5)
    report = run.journal.report()
    assert run.costs() == [("death", 7, 6.5, 4)] and not report.incidents[0].is_open
    assert report.useful_share == 1 - 6.5 / 47.5 and report.seconds_left == 11 * 2
    assert report.curve.steps == (*range(1, 10),)


def test_overlapping_faults_share_their_cost_and_an_arrival_takes_none_of_it(run):
    run.make(1)
    run.journal.note(IncidentKind.ARRIVAL, ["new"], "")
    run.prepare(2, death("w1"), m.Departure("w2", "it is late", False, "evicted"), waited=10)
    run.make(2)
    assert run.costs() == [("arrival", 1, 0, 0), ("death", 1, 6, 0), ("hang", 1, 6, 0)]
    assert run.journal.report().totals.faults == 2


def test_a_wait_for_a_survivors_own_work_is_no_cost_of_a_death_meanwhile(run):
    run.make(1)
    run.journal.begin_preparing()
    run.now += 60
    run.journal.note_departure(death("w2"), is_newcomer=False, waited=30)
    run.now += 1
    run.journal.end_preparing()
    assert run.costs() == [("death", 1, 1, 0)]


def test_a_task_that_leaves_over_its_batch_is_one_incident_and_one_that_finishes_is_none(run):
    run.make(1)
    run.journal.note(IncidentKind.BAD_BATCH, ["w1"], "it gives an error \udcff", 0)
    run.fail(1)
    run.make(2)
    gone = m.Departure("w1", "ValueError", False, "left", True), m.Departure("w2", "", True, "left")
    run.prepare(2, *gone)
    run.make(3)
    assert run.costs() == [("bad batch", 1, 3, 1)]
    assert codec.decode(codec.encode(report := run.journal.report())) == report


def test_a_newcomer_goes_on_with_an_open_incident(run):
    run.make(1, 2)
    run.fail(1)
    run.prepare(2, death("w0"))
    exported, run.now = run.journal.export(), 5.0  # another host has another clock
    run.journal = journals.Journal()
    run.journal.adopt(exported)
    run.prepare(1)
    run.make(3)
    assert run.costs() == [("death", 2, 4, 1)] and run.journal.report().curve.seconds == (1, 1, 5)


def test_neither_the_journal_nor_the_driver_grows_with_the_run(run):
    driver = Registry(Job(), 2.0, map(str, itertools.count()).__next__)
    driver.received("s", m.Hello("default", "w0", m.Contact()), 0.0)
    driver.drain(0.0)

    def train(steps):
        for step in steps:
            if step % 10 == 0:
                run.prepare(1, death(f"w{step}"))
            run.make(step, loss=math.nan if step % 7 == 0 else step)
            if step % 100 == 0:
                stuck = m.Vitals(step=m.StepVitals(stack=f"line {step}"))
                for message in run.journal.report(), stuck:
                    driver.received("s", codec.decode(codec.encode(message)), run.now)
                driver.drain(run.now)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = train(range(1, 2001)), train(range(2001, 16_001))
    tracemalloc.stop()
    assert late < early + 20_000
    shown = read_answer(driver.run_command(m.Command("status"), run.now))["groups"]["default"]
    training = json.loads(json.dumps(shown["training"], allow_nan=False))
    assert (training["faults"], training["lost_seconds"]) == (1600, 1600)
    assert training["curve"][0][0] <= 64 and training["curve"][-1][0] == 16_000
