"""Both engines see every change to a dict, and nothing else."""

from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groupcomm import reference
from groupcomm.native import native
from groupcomm.torch.state import dict_watch

# An unpickled module's keys are not interned. Two of the values are equal, but not the same.
KEYS, VALUES = ("a", "b", "".join(["train", "ing"]), None), ([], [], None)
EDITS = st.lists(st.tuples(st.integers(0, 11), st.sampled_from(KEYS), st.integers(-1, 2)))


def edit(dicts, edits):
    for place, key, value in edits:
        if value < 0:
            dicts[place].pop(key, None)
        else:
            dicts[place][key] = VALUES[value]
    return [[(k, k == "training" or id(v)) for k, v in each.items()] for each in dicts]


@pytest.mark.parametrize("engine", [native, reference])
@settings(deadline=None, derandomize=True, max_examples=300)
@given(first=EDITS, then=EDITS.map(lambda edits: edits[:2]))
def test_it_sees_just_the_changes(engine, first, then):
    dicts = [kind() for kind in (dict, OrderedDict) * 6]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dict_watch, "have_items", engine.have_items)
        before, watch = edit(dicts, first), dict_watch.DictWatch(dicts, ignored="training")
        assert watch.is_unchanged()
        assert (edit(dicts, then) == before) == watch.is_unchanged()
        assert not dict_watch.DictWatch([{}, ["no dict"]]).is_unchanged()
