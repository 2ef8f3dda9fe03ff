"""The values that trip collective libraries up."""

import resource
import subprocess
import sys
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from groupcomm.values.serialization import SerializedValue
from tests.cluster import caught
from tests.integration.collectives.test_results import same

Pair = namedtuple("Pair", "left right")


def awkward(rank):
    base = np.arange(24.0).reshape(4, 6) + rank
    read_only = base.copy()
    read_only.flags.writeable = False
    unaligned = np.zeros(25 * 8, np.uint8)[1:-7].view(np.float64)
    unaligned[:] = base.ravel()
    wide = np.broadcast_to(base[0], (3, 6))
    return [base.T, base[::2, ::-3], read_only, base[:0], base[0, 0, ...], unaligned, wide]


@pytest.mark.parametrize("size", [1, 3])
def test_awkward_arrays_give_what_numpy_gives(each_transport, size):
    def work(group):
        for index, mine in [*enumerate(awkward(group.rank))] * 2:
            everyone = [awkward(rank)[index] for rank in range(size)]
            total = np.asarray(sum(everyone))
            result = group.allreduce(mine)
            assert type(result) is np.ndarray and not np.shares_memory(result, mine)
            same(result, total)
            same(group.broadcast(mine, root=size - 1), everyone[-1])
            same(group.allgather(mine)[-1], everyone[-1])
            assert all(type(part) is np.ndarray for part in group.allgather(mine))
            strided = np.zeros((*mine.shape, 2))[..., 0]
            same(group.allreduce(mine, out=strided), total)
            same(group.broadcast(mine, out=strided), everyone[0])
            same(mine, everyone[group.rank])
        overlapping = np.arange(11.0)
        for _ in range(3):
            overlapping[:] = np.arange(11)
            same(group.allreduce(overlapping[:10], out=overlapping[1:]), size * np.arange(10.0))
        swapped = np.array([1, 2], ">i4")
        assert group.allreduce(swapped).tolist() == [size, 2 * size]
        assert "with the dtype >i4" in str(caught(lambda: group.allreduce(swapped, out=swapped)))
        return True

    assert all(each_transport.run(size, work))


def test_types_are_exact_and_means_do_not_overflow(each_transport):
    def work(group):
        rank, bfloat16 = group.rank, ml_dtypes.bfloat16
        same(group.allreduce(np.int64([2**60 + rank])), np.int64([3 * 2**60 + 3]))
        same(group.allreduce(np.uint64([2**64 - 1 - rank]), "min"), np.uint64([2**64 - 3]))
        same(group.allreduce(np.complex64([rank + 1j])), np.complex64([3 + 3j]))
        same(group.allreduce(np.array([rank + 1j]), "prod"), np.array([1j * (1 + 1j) * (2 + 1j)]))
        same(group.allreduce(np.array([rank == 1, True]), "and"), np.array([False, True]))
        same(group.allreduce(np.array([rank == 1]), "mean"), np.array([1 / 3]))
        same(group.allreduce(np.int8([127]), "mean"), np.array([127.0]))
        for length in (1, 300_000):
            # In 16 bits, each 1 alone would be lost beside the large number.
            same(
                group.allreduce(np.full(length, [2048, 1, 1][rank], "f2")),
                np.full(length, 2050, "f2"),
            )
            total = group.allreduce(np.full(length, [256, 1, 1][rank], bfloat16))
            assert total.dtype == bfloat16 and (total == 258).all()
            for dtype in ("f2", "f4", "f8"):
                huge = np.full(length, 2.0 ** (np.finfo(dtype).maxexp - 1), dtype)
                same(group.allreduce(huge, "mean"), huge)
                poisoned = np.full(length, np.nan if rank == 1 else rank, dtype)
                assert np.isnan([group.allreduce(poisoned, op) for op in ("min", "max")]).all()
        return (
            group.allreduce(2**200 + rank),
            group.allreduce(rank, "mean"),
            group.allreduce(rank > 0, "or"),
        )

    assert each_transport.run(3, work) == [(3 * 2**200 + 3, 1.0, True)] * 3


def test_containers_come_back_as_they_went_in_whatever_the_order_of_keys(cluster):
    def work(group):
        entries = [
            ("pair", Pair(np.float32(1), [2, 0.5, 1j])),
            ("large", np.full(50_000, 2.0)),
            (3, OrderedDict(b=np.ones(2, "i2"), a=())),
            ("small", np.arange(6.0).reshape(2, 3)),
        ]
        value = dict(entries[:: 1 if group.rank else -1])
        total = group.allreduce(value)
        assert list(total) == list(value)
        assert repr(total["pair"]) == "Pair(left=np.float32(2.0), right=[4, 1.0, 2j])"
        assert type(total[3]) is OrderedDict and total[3]["a"] == ()
        same(total[3]["b"], np.full(2, 2, "i2"))
        out = {key: value[key] for key in value if key in ("large", "small")}
        assert group.allreduce(out, out=out) is out
        same(out["small"], total["small"])
        same(out["large"], np.full(50_000, 4.0))
        group.broadcast({"small": out["small"] * 0, "large": out["large"] + 1}, out=out)
        return out["small"].sum(), out["large"][-1], group.reduce_scatter([1, 2, 3])

    assert cluster.run(2, work) == [(0, 5, [2, 4]), (0, 5, [6])]


def test_empty_and_plain_messages_are_delivered(each_transport):
    messages = [b"", None, "", [], {}, (), 0, False, -(2**80), {(1, 2): b"x" * 600_000}, 1.5j]

    def work(group):
        return [group.broadcast(message if group.rank == 0 else "ignored") for message in messages]

    assert list(map(repr, each_transport.run(3, work))) == [repr(messages)] * 3


def test_strings_of_no_width_leave_the_next_letter_whole(cluster):
    def work(group):
        if group.rank == 0:
            return group.send(np.ndarray(3, "U0"), 1), group.send("next", 1), group.barrier()
        return group.recv(0).tolist(), group.recv(0), group.barrier()

    assert cluster.run(2, work)[1] == (["", "", ""], "next", None)


def test_results_share_memory_with_nothing(each_transport):
    def work(group):
        mine, kept = np.zeros(1000), []
        for turn in range(20):
            mine[:] = turn
            kept.append(
                [group.allreduce(mine, "max"), group.broadcast(mine), *group.allgather(mine)]
            )
            mine[:] = -1
        return all((np.array(results) == turn).all() for turn, results in enumerate(kept))

    assert all(each_transport.run(3, work))


def test_tensors_come_back_as_tensors(cluster):
    pytest.importorskip("torch")

    def work(group):
        import torch

        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64):
            for _ in range(3):
                mine = torch.arange(6).reshape(2, 3).to(dtype)
                for result in (
                    group.allreduce(mine.T).T,
                    group.broadcast(2 * mine),
                    group.allreduce(mine),
                ):
                    assert result.dtype == dtype and torch.equal(result, 2 * mine)
                assert torch.equal(group.scatter(mine), mine[group.rank : group.rank + 1])
                assert torch.equal(
                    group.reduce_scatter(mine), 2 * mine[group.rank : group.rank + 1]
                )
                assert group.allreduce(mine, out=mine) is mine and mine[1, 2] == 10
        saved = torch.ones(2)
        for _ in range(3):
            loss = (torch.ones(2, requires_grad=True) * saved).sum()
            group.allreduce(saved, out=saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        parameter = torch.nn.Parameter(torch.tensor(float(group.rank)))
        group.allreduce({"p": parameter}, "mean", out={"p": parameter})
        torch.manual_seed(group.rank)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        assert group.sync({"model": model, "optimizer": optimizer})["model"] is model
        return parameter.item(), model.weight.tolist()

    first, second = cluster.run(2, work)
    assert first == second and first[0] == 0.5


def test_torch_is_not_imported_unless_it_is_used():
    script = (
        "import sys, groupcomm, numpy\n"
        "with groupcomm.join() as g: g.allreduce(numpy.ones(2)), g.broadcast({'a': 1})\n"
        "assert not {'torch', 'pydantic', 'click'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "" and "group of one" in done.stderr


@pytest.mark.slow
def test_an_array_over_2_gib_takes_little_extra_memory(each_transport):
    def work(group):
        length = (2 << 30) // 4 + 1001
        mine, out = np.full(length, group.rank + 1, "f4"), np.full(length, 0, "f4")
        mine[-1] = 10
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        group.allreduce(mine, out=out)
        assert (out[:-1].min(), out[:-1].max(), out[-1]) == (3, 3, 20)
        group.broadcast(mine, out=out)
        assert (out[:-1].min(), out[:-1].max(), out[-1]) == (1, 1, 10)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    assert max(each_transport.run(2, work)) < 64 << 10


leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(2**100), 2**100)
    | st.floats()
    | st.text()
    | st.binary()
    | arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
    | arrays.scalar_dtypes().flatmap(arrays.from_dtype)
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner)
        ),
        max_leaves=8,
    )
)
def test_any_value_survives_packing(value):
    assert repr(SerializedValue(value).copy()) == repr(value)


def test_many_small_arrays_travel_as_one_call_by_either_way(each_transport):
    """Rank 1's arrays are strided at first, so only rank 0 packs them in C."""

    def work(group):
        for turn in range(8):
            rows, stride = 2 + turn // 6, 2 if group.rank and turn < 4 else 1
            names = [f"layer{index}" for index in range(200)][:: 1 if group.rank else -1]
            value = {
                name: np.full((rows, 3 * stride), int(name[5:]))[:, ::stride] for name in names
            }
            calls = group.stats().calls
            total = group.allreduce(value)
            assert list(total) == names and group.stats().calls == calls + 1
            assert group.allreduce(value, out=value) is value
            listed = group.allreduce([value[name] for name in sorted(names)], "max")
            for name, maximum in zip(sorted(names), listed, strict=True):
                for result in (total[name], value[name], maximum):
                    same(result, np.full((rows, 3), 2 * int(name[5:])))
        return True

    assert all(each_transport.run(2, work))


def test_jax_arrays_come_back_as_such_and_other_dlpack_arrays_as_numpy(cluster):
    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    def work(group):
        import jax

        tree = {"w": jax.numpy.ones(300_000), "b": jax.numpy.ones(2, jax.numpy.bfloat16)}
        group.send(tree, 1 - group.rank)
        results = group.allreduce(tree), group.broadcast(tree), group.recv(1 - group.rank)
        leaves = jax.tree.leaves(results)
        assert all(isinstance(leaf, jax.Array) for leaf in leaves)
        found = [(str(leaf.dtype), float(leaf.min())) for leaf in leaves]
        return found, group.allreduce(Foreign(np.ones(2))).tolist()

    expected = [(dtype, total) for total in (2, 1, 1) for dtype in ("bfloat16", "float32")]
    assert cluster.run(2, work) == [(expected, [2, 2])] * 2


def test_a_tensor_can_still_be_resized_after_a_call(cluster):
    import torch

    def work(group):
        tensor = torch.ones(3)
        group.allreduce(tensor, out=tensor)
        group.allgather(tensor[3:])
        return tensor.resize_(1000)[:3].tolist()

    assert cluster.run(2, work) == [[2, 2, 2]] * 2
