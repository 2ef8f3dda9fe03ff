"""The parts of an exact run that need no other task."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from groupcomm.torch.training.exact import operators
from groupcomm.torch.training.exact.exchanges import plan_exchanges
from groupcomm.torch.training.health.audits import Claim, choose_auditor, find_dispute
from groupcomm.torch.training.health.trials import Trial


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1), st.booleans())
def test_exchanges_carry_each_batch_once_and_in_order(batches, has_stages):
    owners, stages = [owner for owner, _ in batches], sorted(stage for _, stage in batches)
    plans = [plan_exchanges(dict(enumerate(owners)), stages * has_stages, n) for n in range(4)]
    carried = [plans[rank][n].batch for n, each in enumerate(plans[0]) for rank in each.senders]
    assert carried == list(range(len(owners)))
    for plan in plans if has_stages else ():
        assert all(stages[each.batch] == each.stage for each in plan if each.batch is not None)


CALLS = {
    "add": lambda a, b, c: a.add(b, alpha=0.37),
    "sub": lambda a, b, c: a.sub(b, alpha=0.37),
    "lerp": lambda a, b, c: a.lerp(b, 0.1) + a.lerp(b, 0.9),
    "addcmul": lambda a, b, c: a.addcmul(b, c, value=0.37),
    "addcdiv": lambda a, b, c: a.addcdiv(b, c, value=0.37),
    "mul": lambda a, b, c: a * b * 0.37 * torch.tensor(0.37, dtype=torch.float64),
    "div": lambda a, b, c: a / b / 0.37 / torch.tensor(0.37, dtype=torch.float64),
    "sqrt": lambda a, b, c: a.abs().sqrt() + 0.37 - b,
    "reciprocal": lambda a, b, c: a.reciprocal(),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_operators_that_run_on_shards_do_not_depend_on_the_cut(dtype):
    values = torch.randn(3, 7000, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert CALLS.keys() >= operators.TESTED
    for name, call in CALLS.items():
        if name in operators.SIMPLE or (name in operators.TESTED and dtype.itemsize > 2):
            pieces = [call(*(row.clone() for row in each)) for each in values.split(7, dim=1)]
            assert torch.equal(torch.cat(pieces), call(*values)), name


def test_an_auditor_is_as_far_away_as_can_be():
    hosts = {"a": ("m", "1"), "b": ("m", "1"), "c": ("m", "2"), "d": ("n", "1"), "e": ("n", "1")}
    chosen = [
        {choose_auditor("a", tasks, hosts, n) for n in range(9)} for tasks in ("abcde", "abc", "ab")
    ]
    assert chosen == [{"d", "e"}, {"c"}, {"b"}]


@pytest.mark.parametrize(
    ("attempts", "workers", "at_fault", "stops"),
    [
        (["a1 b2"], "abc", (), False),
        (["a1 b2"], "ab", (), True),
        (["a1 b2", "a1 c2"], "abc", ("a",), False),
        (["a1 b2", "a2 c2"], "abc", ("a",), False),  # a fault that does not come again
        (["a1 b2", "a1 c3"], "abc", (), True),
        (["a1 b2", "a1 c3", "a1 d3"], "abcd", ("a", "b"), False),
        (["a1 b2", "a1"], "abc", (), True),  # the third has passed over its stand-in
    ],
)
def test_a_dispute_ends_with_two_that_agree_or_with_a_stop(attempts, workers, at_fault, stops):
    trial = Trial()
    for attempt in attempts:
        claims = [Claim(4, task, int(digest)) for task, digest in attempt.split()]
        trial = trial.after_dispute(find_dispute([*trial.dispute, *claims]), workers, "stop")
    assert (trial.at_fault, bool(trial.verdict)) == (at_fault, stops)
