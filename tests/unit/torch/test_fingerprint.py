"""A fingerprint's samples show a write that torch does not count, whatever the tensors' types."""

import pytest
import torch

from groupcomm.torch.state.tensors import Fingerprint

DTYPES = torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.complex64
SHAPES = (), (1,), (7,), (9, 2), (1000, 1000)


def make_tensors():
    tensors = [torch.zeros(shape, dtype=dtype) for dtype in DTYPES for shape in SHAPES]
    return [*tensors, torch.zeros(100)[37:], torch.zeros(0), torch.zeros(4)[4:]]


def test_a_write_through_data_shows_in_any_tensor():
    tensors = make_tensors()
    before = Fingerprint(tensors, tensors)
    for tensor in tensors[:-2]:
        assert Fingerprint(tensors, tensors).matches(before)
        tensor.data.fill_(1)
        now = Fingerprint(tensors, tensors, before)
        assert now.differs(before) and not now.matches(before)
        before = now


@pytest.mark.parametrize("tensors", [[], [torch.zeros(0)], [torch.full((3,), torch.nan)]])
def test_untouched_tensors_match(tensors):
    before = Fingerprint(tensors, tensors)
    assert not Fingerprint(tensors, tensors, before).differs(before)


def test_a_storage_may_be_freed_between_fingerprints():
    tensors = [torch.ones(1 << 20), torch.ones(3)]
    before = Fingerprint(tensors, tensors)
    tensors[0].untyped_storage().resize_(0)
    tensors[0].untyped_storage().resize_(4 << 20)
    tensors[0].data.fill_(2)
    assert not Fingerprint(tensors, tensors, before).matches(before)
