"""The timing and aggregation rules of rounds, on a simulated clock."""

import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import trim_mean

from groupcomm import ConfigError, RoundAborted, TooFewReplies
from groupcomm.rounds.aggregation import Reply
from groupcomm.rounds.coordinator.kinds import find_kind, register
from groupcomm.rounds.coordinator.late_replies import LateReplies
from groupcomm.rounds.coordinator.round import HOPELESS_SECONDS, Loss, Round
from groupcomm.rounds.plan import make_plan

NEVER = math.inf


def body(value, weight=1.0):
    return SimpleNamespace(open=lambda: (weight, value), discard=lambda: None)


class World:
    """Each site is (seconds, what): a value, a function of the request, or a `Loss` to be."""

    def __init__(self, joins=(), weights=(), **sites):
        self.behaviours, self.joins, self.weights = sites, dict(joins), dict(weights)
        self.time, self.request_id, self.events, self.late = 0.0, 0, [], LateReplies()
        self.endings = []

    def round(self, value=None, name="train", **given):
        self.late.begin_round(name)
        self.started = self.time
        plan = make_plan(given, {}, None)
        return find_kind(plan.kind)(Round(self, name, value, plan))

    @property
    def took(self):
        return pytest.approx(self.time - self.started)

    def now(self):
        return self.time

    def sites(self):
        return tuple(site for site in self.behaviours if self.joins.get(site, 0) <= self.time)

    def push(self, value, plan, header, to_all):
        self.send(dict.fromkeys(plan.targets, value), header, self.now() + plan.timeout)

    def send(self, targets, header, deadline):
        self.request_id += 1
        self.targets = set(targets)
        self.late.issue(self.request_id)
        for site, value in targets.items():
            delay, what = self.behaviours[site] if site in self.sites() else (0, Loss("", "absent"))
            if isinstance(what, Loss):
                event = what._replace(site=site)
            else:
                answer = what(value) if callable(what) else what
                event = Reply(site, body(answer, self.weights.get(site, 1.0)))
            self.events.append((self.time + delay, self.request_id, event))
        self.events.sort(key=lambda entry: entry[0])

    def next(self, until, max_age):
        while not (late := max_age and self.late.take(max_age, self.targets)):
            if not self.events or self.events[0][0] > until:
                self.time = max(self.time, until)
                return None
            at, request_id, event = self.events.pop(0)
            self.time = max(self.time, at)
            if request_id == self.request_id:
                return event
            if isinstance(event, Reply):
                self.late.keep(event.site, request_id, event.body)
        return late

    def why_silent(self, site):
        return ""

    def finish(self, abort, *, accept_late):
        self.endings.append(abort)


def test_it_ends_early_when_all_have_replied():
    world = World(a=(1, 1.0), b=(2, 3.0))
    result = world.round(min_responses=1, grace=30)
    assert (result.value, result.contributors, result.missing, world.took) == (2, ("a", "b"), {}, 2)


def test_the_grace_starts_when_min_responses_have_replied():
    world = World(a=(1, 1.0), b=(10, 2.0), c=(14.9, 3.0), d=(15.1, 99.0))
    result = world.round(min_responses=2, grace=5)
    assert (result.value, world.took) == (2, 15)
    assert result.missing == {"d": "no reply before the round ended"}


def test_the_timeout_overrides_the_grace():
    world = World(a=(1, 1.0), b=(9, 2.0))
    result = world.round(min_responses=1, grace=30, timeout=8)
    assert (result.missing, world.took) == ({"b": "no reply before the timeout"}, 8)


def test_too_few_replies_raise_at_the_timeout_with_what_arrived():
    world = World(a=(1, 4.0), b=(NEVER, 0.0))
    with pytest.raises(TooFewReplies, match=r"1 of the 2 .*b: no reply") as raised:
        world.round(timeout=60)
    result = raised.value.result
    assert (result.value, result.contributors, world.took) == (4, ("a",), 60)


def test_a_loss_is_reported_at_once():
    world = World(a=(1, 1.0), b=(2, Loss("", "it broke")))
    assert (world.round(min_responses=1, grace=30).missing, world.took) == ({"b": "it broke"}, 2)


def test_a_round_that_cannot_reach_its_quorum_does_not_sit_out_the_timeout():
    world = World(a=(3, Loss("", "it broke")), b=(4, 1.0), c=(NEVER, 0.0))
    with pytest.raises(TooFewReplies) as raised:
        world.round()
    assert (raised.value.result.contributors, world.took) == (("b",), 3 + HOPELESS_SECONDS)


def test_with_no_sites_it_raises_at_once_unless_it_is_a_push():
    with pytest.raises(TooFewReplies, match="no more sites"):
        World().round()
    world = World(a=(1, 1.0))
    assert (world.round(min_responses=0).contributors, world.took) == ((), 0)
    assert World().round(min_responses=0).value is None


def test_a_site_aborts_the_round_for_all():
    world = World(a=(1, Loss("", "bad data", aborts=True)), b=(9, 1.0))
    with pytest.raises(RoundAborted, match="a aborted round 'train': bad data"):
        world.round(min_responses=1)
    assert (world.endings, world.took) == (["bad data"], 1)


def test_a_late_reply_stays_out_of_later_rounds():
    world = World(a=(2, lambda x: x), b=(3, lambda x: x))
    for value in (1.0, 2.0, 3.0):
        result = world.round(value, min_responses=1)
        assert (result.value, result.ages) == (value, {"a": 0})


def test_a_round_that_asks_gets_a_late_reply_once_and_with_its_age():
    world = World(a=(2, lambda x: x), b=(5, lambda x: x))
    rounds = [world.round(value, op=None, min_responses=1) for value in (1, 2)]
    rounds += [world.round(3, op=None, min_responses=2, max_age=2)]
    assert (rounds[2].value, rounds[2].ages) == ({"a": 3, "b": 1}, {"a": 0, "b": 2})
    assert world.round(4, op=None, min_responses=2, max_age=2).value == {"a": 4, "b": 2}


def test_a_late_reply_yields_to_a_fresh_one_and_keeps_to_its_name_and_age():
    world = World(a=(2, lambda x: x), b=(3, lambda x: x))
    world.round(1.0, min_responses=1)
    assert world.round(2.0, min_responses=1, grace=9, max_age=1).value == 2
    world.round(3.0, min_responses=1)
    assert world.round(4.0, "other", min_responses=1, max_age=9).ages == {"a": 0}
    world.round(5.0, min_responses=1, targets=["a"])
    assert world.round(6.0, min_responses=1, max_age=1).ages == {"a": 0}


def test_a_late_reply_neither_hides_an_unfit_one_nor_answers_another_question():
    world = World(a=(2, 1.0), b=(3, lambda x: x))
    world.round(5.0, min_responses=1)
    result = world.round(math.nan, min_responses=1, grace=9, max_age=1)
    assert result.contributors == ("a",) and "non-finite" in result.missing["b"]

    def score_then_train(round):
        round.ask(round.targets, 1000.0, min_responses=1, max_age=0)
        return round.ask(["a", "c"], 1.0, min_responses=1, max_age=9, timeout=2)

    register("score_then_train", score_then_train)
    world = World(a=(2, lambda x: x), c=(5, lambda x: x if x == 1000 else math.nan))
    assert [world.round(kind="score_then_train").value for _ in range(3)] == [1, 1, 1]


def test_a_relay_keeps_its_order_and_transforms_between_hops():
    world = World(**{site: (1, lambda x, site=site: x + site) for site in "abc"})
    result = world.round("", kind="relay", targets=["c", "a", "b"], transform=lambda x: x + "-")
    assert (result.value, result.contributors, world.took) == ("c-a-b", ("c", "a", "b"), 3)


def test_a_relay_skips_the_lost_the_slow_and_the_unfit_and_takes_in_a_newcomer():
    world = World(
        joins={"f": 3},
        a=(1, lambda x: x + 1),
        b=(1, Loss("", "it broke")),
        c=(6, 100),
        d=(0.5, math.nan),
        d2=(0.5, None),
        e=(1, lambda x: x + 1),
        f=(1, lambda x: x + 1),
    )
    result = world.round(0, kind="relay", hop_timeout=5, transform=lambda x: 10 * x)
    assert (result.value, result.contributors, world.took) == (111, ("a", "e", "f"), 10)
    assert list(result.missing) == ["b", "c", "d", "d2"]


def test_the_timeout_ends_a_relay():
    world = World(a=(4, 1), b=(4, 2), c=(4, 3))
    result = world.round(0, kind="relay", timeout=6, hop_timeout=5)
    assert (result.value, list(result.missing), world.took) == (1, ["b", "c"], 6)


def test_a_long_wait_names_who_is_late(caplog):
    World(a=(1, 1.0), b=(12, 1.0)).round()
    assert caplog.messages == [f"groupcomm: round 'train' has waited {s} s for b" for s in (5, 10)]


@settings(derandomize=True, deadline=None)
@given(
    delays=st.lists(st.integers(1, 40), min_size=1, max_size=6, unique=True),
    needed=st.integers(1, 6),
    grace=st.integers(0, 20),
    timeout=st.integers(1, 50),
)
def test_any_schedule_ends_when_the_rules_say(delays, needed, grace, timeout):
    needed = min(needed, len(delays))
    world = World(**{f"s{delay}": (delay, 1.0) for delay in delays})
    end = min(max(delays), sorted(delays)[needed - 1] + grace + 0.25, timeout + 0.5)
    try:
        result = world.round(min_responses=needed, grace=grace + 0.25, timeout=timeout + 0.5)
    except TooFewReplies as error:
        result = error.result
        assert len(result.contributors) < needed
    assert world.took == end
    assert result.contributors == tuple(f"s{delay}" for delay in sorted(delays) if delay <= end)
    assert sorted([*result.contributors, *result.missing]) == sorted(world.behaviours)


def aggregate(values, weights=(), request=None, **given):
    sites = {f"s{index}": (index + 1, value) for index, value in enumerate(values)}
    world = World(weights=zip(sites, weights, strict=False), **sites)
    return world.round(request, **{"min_responses": 1, "grace": 99} | given)


@pytest.mark.parametrize("count", [1, 2, 5, 10])
def test_the_aggregators_match_numpy(count):
    draw = np.random.default_rng(count)
    rows, weights = draw.normal(size=(count, 300, 200)), draw.uniform(1, 9, count)
    for op, expected in {
        "mean": np.average(rows, 0, weights),
        "sum": rows.sum(0),
        "median": np.median(rows, 0),
        "trimmed_mean": trim_mean(rows, 0.2),
    }.items():
        result = aggregate([{"w": row} for row in rows], weights, op=op, trim=0.2)
        np.testing.assert_allclose(result.value["w"], expected, atol=1e-12)
        assert result.weight == pytest.approx(weights.sum())
    own = aggregate(rows[:, 0, 0], weights, op="numpy:dot")
    assert own.value == pytest.approx(weights @ rows[:, 0, 0])


@pytest.mark.parametrize("op", ["mean", "median"])
def test_a_value_comes_back_as_the_same_types(op):
    def value(x):
        parts = {
            "half": np.full(2, 20000 * x, np.float16),
            "brain": np.full((), x, ml_dtypes.bfloat16),
            "tensor": torch.full((2, 1), x, dtype=torch.bfloat16),
            "rest": (x, float(x), np.float32(x), np.empty((0, 3)), np.array([x])),
        }
        return dict(reversed(parts.items())) if x == 3 else parts

    expected = value(2) | {"rest": (2.0, *value(2)["rest"][1:4], np.array([2.0]))}
    assert repr(aggregate([value(1), value(3)], op=op).value) == repr(expected)


def test_sums_are_exact_and_mixed_types_widen():
    assert aggregate([2**70, 1], op="sum").value == 2**70 + 1
    assert aggregate([np.array([2**60]), np.array([1])], op="sum").value.tolist() == [2**60 + 1]
    assert aggregate([[1, 0.5], [0.5, 1]], op="sum").value == [1.5, 1.5]
    assert aggregate([np.array([1]), np.float32([0.5])], op="sum").value.tolist() == [1.5]
    assert aggregate([np.uint8([200])] * 3, op="sum").value.tolist() == [600]
    assert aggregate([None, None]).contributors == ("s0", "s1")


@pytest.mark.parametrize("op", ["mean", "sum", "median", "trimmed_mean"])
@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (np.ones(1), "wrong shape: shape (1,), not shape (3,)"),
        ({"w": np.ones(3)}, "wrong shape"),
        (None, "wrong shape"),
        (np.array([1, np.nan, 1]), "non-finite"),
        (torch.full((3,), math.inf, dtype=torch.bfloat16), "non-finite"),
        ("text", "cannot be aggregated"),
    ],
)
def test_an_unfit_reply_is_left_out_and_named_even_if_it_comes_first(op, bad, reason):
    for good in (1, 2):
        result = aggregate([bad, *[np.ones(3)] * good], [7], np.zeros(3), op=op)
        assert result.value.tolist() == [good if op == "sum" else 1] * 3
        assert result.weight == good and reason in result.missing["s0"]


def test_where_the_right_shape_is_in_doubt_no_reply_counts():
    for replies, request in [([[1], [1, 1]], None), ([[1], [1], [1, 1]], [0, 0])]:
        with pytest.raises(TooFewReplies, match="give `like`"):
            aggregate(replies, [], request)
    assert aggregate([None, [1], [3]], [], None).value == [2]


def test_a_trimmed_mean_of_few_replies_drops_an_outlier():
    assert aggregate([1.0, 2.0, 1e9], op="trimmed_mean").value == 2
    assert aggregate([1.0, 2.0, 6.0], op="trimmed_mean", trim=0.1).value == 3


def test_like_outvotes_a_majority_and_unfit_replies_do_not_make_a_quorum():
    assert aggregate([[1, 1], [1, 1], [5]], like=[0], grace=0).value == [5]
    with pytest.raises(TooFewReplies):
        aggregate([1.0, math.inf], min_responses=2)
    with pytest.raises(TooFewReplies, match="every weight is 0"):
        aggregate([1.0, 2.0], [0, 0])


def test_the_job_file_overrides_the_call_and_a_project_the_job_file():
    entry = {"grace": 2, "timeout": 3, "op": None, "projects": {"p": {"grace": 4, "op": "none"}}}
    given = {"grace": 1, "timeout": 1, "op": "sum", "max_age": 1}
    plans = [make_plan(given, entry, project) for project in (None, "other", "p")]
    assert [(plan.grace, plan.timeout, plan.op, plan.max_age) for plan in plans] == [
        (2, 3, "sum", 1),
        (2, 3, "sum", 1),
        (4, 3, None, 1),
    ]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"op": "meen"}, "did you mean 'mean'"),
        ({"op": "nowhere:f"}, "cannot be imported"),
        ({"kind": "rely"}, "did you mean 'relay'"),
        ({"grace": -1}, "grace must be"),
        ({"timeout": math.nan}, "timeout must be"),
        ({"min_responses": 1.5}, "min_responses must be"),
        ({"trim": 0.5}, "trim must be"),
        ({"targets": [0]}, "a name in targets"),
        ({"targets": 3}, "a list of names"),
        ({"function": "train"}, "package.module:function"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        World(a=(1, 1)).round(**given)
