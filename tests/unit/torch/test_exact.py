"""The parts of an exact run that need no other task."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from groupcomm.torch.training import whole_tensors
from groupcomm.torch.training.exact.exchanges import plan_exchanges
from groupcomm.torch.training.health.audits import (
    BatchDigest,
    choose_arbiter,
    choose_auditor,
    find_dispute,
    list_places,
)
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
    assert CALLS.keys() >= whole_tensors.TESTED
    for name, call in CALLS.items():
        if name in whole_tensors.SIMPLE or (name in whole_tensors.TESTED and dtype.itemsize > 2):
            pieces = [call(*(row.clone() for row in each)) for each in values.split(7, dim=1)]
            assert torch.equal(torch.cat(pieces), call(*values)), name


HOSTS = {"a": ("m", "1"), "b": ("m", "1"), "c": ("m", "2"), "d": ("n", "1"), "e": ("n", "1")}
HOSTS |= dict.fromkeys("vwxyz", ("o", "1"))


def test_an_auditor_is_as_far_away_as_can_be():
    for tasks, auditors in ("abcde", "de"), ("abc", "c"), ("ab", "b"):
        places = list_places(tasks, HOSTS)
        assert {choose_auditor("a", places, turn) for turn in range(9)} == set(auditors)


@pytest.mark.parametrize(
    ("digests", "at_fault"),
    [
        ("x1 y2", None),
        ("x1 y2 z2", "x"),
        ("x2 y1 z2", "y"),
        ("x1 y2 z3", None),
        ("w1 x2 y3 z3", "wx"),
        ("a1 b2 d2 e2", "a"),
        ("a1 b1 d2 e2", None),  # two machines, each of one mind
        ("a1 b1 v2 w2 x2", "ab"),
        ("a1 b1 d2 v2", "a"),
        ("d1 v2 w2 x2 y2 z2", "d"),
    ],
)
def test_a_dispute_ends_with_tasks_that_agree_or_with_a_stop(digests, at_fault):
    results, trial = dict(digests.split()), Trial()
    places = list_places(list(results), HOSTS)
    owner = next(iter(results))
    other = choose_auditor(owner, places, 0)
    while not (trial.at_fault or trial.verdict):
        claims = [BatchDigest(4, task, int(results[task])) for task in (owner, other)]
        trial = trial.after_dispute(find_dispute([*trial.dispute, *claims]), places, "stop")
        other = choose_arbiter(trial.dispute, places)
    assert "".join(trial.at_fault) == (at_fault or "")


def test_a_fault_that_does_not_come_again_still_counts():
    claims = [
        BatchDigest(4, "x", 1),
        BatchDigest(4, "y", 2),
        BatchDigest(4, "x", 2),
        BatchDigest(4, "z", 2),
    ]
    assert Trial().after_dispute(claims, list_places("xyz", HOSTS), "stop").at_fault == ("x",)


def test_reductions_are_not_local_on_an_accelerator():
    aten, device = torch.ops.aten, torch.empty(1, device="meta")
    local = (
        aten.lerp_.Scalar,
        aten._foreach_addcdiv_.Scalar,
        aten._fused_adamw_.default,
        aten.max.other,
    )
    others = (
        aten.max.default,
        aten._foreach_max.default,
        aten.mm.default,
        aten.normal_.default,
        aten.equal.default,
    )
    assert all(whole_tensors.is_local(each, device, {}) for each in local)
    assert not any(whole_tensors.is_local(each, device, {}) for each in others)
