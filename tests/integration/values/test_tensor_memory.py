"""The engine reads an ordinary tensor's memory by itself, and must leave every other to Python."""

import warnings

import pytest

from groupcomm.errors import ArgumentError, GroupCommError
from tests.cluster import caught

torch = pytest.importorskip("torch")


def odd_tensors(dtype):
    def matrix():
        return torch.arange(24).reshape(4, 6).to(dtype)

    return {
        "plain": matrix(),
        "with an offset": matrix()[1:3],
        "transposed": matrix().T,
        "a column": matrix()[:, 2],
        "a column that keeps its axis": matrix()[:, 2:3],
        "a row of the transpose": matrix()[2:3].T,
        "every other": matrix().view(-1)[::2],
        "channels last": matrix().view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "with no axis": matrix()[2, 3],
        "empty": matrix()[:0],
        "negated lazily": matrix()._neg_view(),
        "a parameter": torch.nn.Parameter(matrix(), requires_grad=dtype.is_floating_point),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_views_are_read_and_written_as_torch_sees_them(cluster, dtype):
    def work(group):
        group.allreduce(torch.ones(1, dtype=dtype))  # from here on, the engine knows the type
        for name, tensor in odd_tensors(dtype).items():
            before = tensor.detach().clone()
            assert torch.equal(group.allreduce(tensor), 2 * before), name
            assert torch.equal(group.broadcast(tensor), before), name
            if not tensor.is_neg():
                group.allreduce(tensor, out=tensor)
                assert torch.equal(tensor, 2 * before), name
        expanded = torch.arange(3).to(dtype).expand(2, 3)
        assert torch.equal(group.allreduce(expanded), 2 * expanded)

    cluster.run(2, work)


def test_the_result_of_a_functional_collective_is_awaited(cluster):
    def work(group):
        from torch.distributed._functional_collectives import AsyncCollectiveTensor

        return group.allreduce(AsyncCollectiveTensor(torch.ones(2))).tolist()

    assert cluster.run(2, work) == [[2, 2]] * 2


def test_a_result_leaves_a_lazy_clone_alone(cluster):
    def work(group):
        tensor = group.allreduce(torch.ones(3)).clone()
        clone = tensor._lazy_clone()
        group.allreduce(tensor, out=tensor)
        return tensor.tolist(), clone.tolist()

    assert cluster.run(2, work) == [([4] * 3, [2] * 3)] * 2


def test_tensors_with_no_dense_memory_here_are_refused(cluster):
    def work(group):
        warnings.simplefilter("ignore")
        dense, freed = group.allreduce(torch.ones(2, 2)), torch.ones(4)
        view = freed[2:]
        freed.untyped_storage().resize_(0)
        odd = {
            "sparse": dense.to_sparse(),
            "compressed": dense.to_sparse_csr(),
            "meta": dense.to("meta"),
            "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
            "freed": freed,
            "a view of a freed one": view,
            "lazy zeros": torch._efficientzerotensor(4),
        }
        errors = {name: type(caught(group.allreduce, tensor)) for name, tensor in odd.items()}
        assert errors == dict.fromkeys(odd, ArgumentError)
        for out in freed, torch.zeros(4)._neg_view():
            assert isinstance(caught(group.allreduce, torch.ones(4), out=out), GroupCommError)
        return group.allreduce(1)

    assert cluster.run(2, work) == [2, 2]
