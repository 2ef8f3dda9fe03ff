"""Checks `overlaps` against what writing to one tensor and reading the other shows."""

import itertools

import torch

from groupcomm.torch.backend.overlap import overlaps


def test_views_overlap_exactly_when_a_write_to_one_shows_in_the_other():
    table = torch.zeros(4, 6, dtype=torch.int32)
    octets, wide = table.view(torch.uint8), table.view(torch.int64)
    views = [table, table.T, table[1], table[1, 2], table[:0], table[:, 0], table[:, 1]]
    views += [table[::2, 1::2], table[1::2, ::3], table.diagonal(), table[2, 2].expand(3, 3)]
    views += [octets[:, 3], octets[:, 4], wide[:, 0], wide[1:, 1], torch.zeros(4, 6)]
    views += [torch.from_numpy(table.numpy()[:, 1:3])]  # another storage, in the same memory
    for one, other in itertools.product(views, repeat=2):
        one.numpy()[...] = -1 if one.dtype.is_signed else 255
        assert overlaps(one, other) == bool(other.any())
        one.numpy()[...] = 0
