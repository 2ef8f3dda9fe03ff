"""A snapshot gives back the state that it was taken of, by each way that it can travel."""

import io
from collections import Counter, OrderedDict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao.optim import AdamW8bit

from groupcomm.torch.state.entries import Entries
from groupcomm.torch.state.files import write_state
from groupcomm.torch.state.snapshot import CPU, WHOLE, LocalPart, Shard, Snapshot
from groupcomm.torch.state.undo import Keep, UndoPoint

Pair = namedtuple("Pair", ["first", "second"])


def to_a_newcomer(source, target, _):
    description, tensors = source.state_dict()
    target.load_state_dict((description, [tensor.clone() for tensor in tensors]))


def through_a_file(source, target, folder):
    with (folder / "state.pt").open("wb") as file:
        write_state(source.snapshot().assemble(), file)
    target.restore(target.read_file(folder / "state.pt"))


def by_undoing(source, target, _):
    target.restore(UndoPoint(source.snapshot()).snapshot)


each_way = pytest.mark.parametrize("way", [to_a_newcomer, through_a_file, by_undoing])


def moved(way, folder, notes):
    source, target = (Entries({"model": nn.Linear(1, 1), "notes": n}) for n in (notes, {}))
    way(source, target, folder)
    return target.parts["notes"]


tensors = st.builds(
    lambda shape, dtype, flips: (
        torch.arange(np.prod(shape, dtype=int))
        .view(shape)
        .to(dtype)
        .permute([*range(len(shape))][:: -1 if flips else 1])
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64]),
    st.booleans(),
)
keys = st.one_of(st.integers(), st.text(), st.tuples(st.integers(), st.none()))
leaves = st.one_of(
    *(tensors, keys, st.floats(), st.binary(), st.complex_numbers(), st.booleans()),
    st.sampled_from([bytearray(b"a"), "\udc80", np.float32(1), np.eye(2), torch.half, {1}, 2**70]),
    st.just(torch.eye(2).to_sparse()),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
        *(st.dictionaries(keys, inner, max_size=3).map(k) for k in (dict, OrderedDict)),
        st.dictionaries(keys, st.integers(0, 9), max_size=1).map(Counter),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=8,
)


@each_way
@settings(max_examples=60, deadline=None, derandomize=True)
@given(value=values)
def test_any_state_comes_back(way, tmp_path_factory, value):
    assert repr(moved(way, tmp_path_factory.getbasetemp(), {0: value})) == repr({0: value})


@each_way
def test_aliases_strides_and_parameters_are_kept(way, tmp_path):
    flat, image = torch.arange(6.0), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    notes = {"row": flat[3:], "flat": flat, "again": flat, "image": image}
    found = moved(way, tmp_path, notes | {"parameter": nn.Parameter(torch.ones(1))})
    found["flat"].neg_()
    assert (found["row"].tolist(), found["again"][1], flat[1]) == ([-3, -4, -5], -1, 1)
    assert found["image"].stride() == image.stride()
    assert type(found["parameter"]) is nn.Parameter and found["parameter"].requires_grad


@each_way
def test_quantized_moments_stay_quantized_and_train_on(way, tmp_path):
    def start():
        model = nn.Linear(64, 64, bias=False)
        return Entries({"model": model, "optimizer": AdamW8bit(model.parameters())})

    def train(entries):
        model, optimizer = entries.parts.values()
        model.weight.grad = model.weight.detach().sin()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        return model.weight.tolist(), type(optimizer.state[model.weight]["exp_avg"])

    source, target = start(), start()
    train(source)
    assert torch.uint8 in {piece.dtype for piece in source.snapshot().pieces}
    way(source, target, tmp_path)
    assert train(target) == train(source)


@given(st.integers(0, 9), st.integers(0, 1), st.integers(1, 5), st.integers(1, 5))
@settings(deadline=None, derandomize=True)
def test_shards_of_one_cut_fill_those_of_another(length, axis, before, after):
    whole = torch.arange(length * 3.0).view(length, 3).transpose(0, axis)
    source = Snapshot.take([LocalPart(whole, tuple(whole.shape), axis)])
    for total in (before, after, WHOLE.total):
        parts = source if isinstance(source, list) else [source]
        source = [Snapshot.allocate(parts[0].specs, Shard(n, total), CPU) for n in range(total)]
        for target in source:
            for part in parts:
                target.copy_overlap_from(part)
        assert torch.equal(torch.cat([each.pieces[0] for each in source], axis), whole)


@pytest.mark.parametrize("keep", [Keep.WATCH, Keep.SAMPLE])
def test_a_piece_that_is_only_watched_shows_a_change(keep):
    tensor = torch.zeros(3)
    point = UndoPoint(Snapshot.take([tensor]), lambda *_: keep)
    assert point.is_intact()
    (tensor if keep is Keep.WATCH else tensor.data).add_(1)
    assert not point.is_intact()


def test_a_full_disk_is_reported_as_that():
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 1000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    with pytest.raises(OSError, match="No space"):
        write_state({"state": {"model": torch.ones(10_000)}}, Full())


@pytest.mark.parametrize("length", [0, 1 << 20])
def test_a_tensor_that_has_arrived_can_be_saved_and_loaded(length):
    (spec,) = Snapshot.take([torch.ones(length)]).specs
    torch.save(spec.allocate(CPU).fill_(1), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).sum() == length


@each_way
def test_the_results_of_a_forward_pass_may_lie_in_any_container(way, tmp_path):
    top = nn.Linear(1, 2)(torch.ones(1, 1)).max(1)
    assert moved(way, tmp_path, {"top": top})["top"].values.item() == top.values.item()


def test_tied_weights_come_to_the_host_as_tensors_of_their_own():
    tied = torch.ones(2)
    state = Snapshot.take({"state": {"model": {"in": tied, "out": tied}}}).copy_to_host()["model"]
    assert len({tied.data_ptr(), state["in"].data_ptr(), state["out"].data_ptr()}) == 3


@each_way
def test_a_parameter_group_that_was_added_later_arrives(way, tmp_path):
    def start():
        model = nn.Linear(1, 1)
        return Entries({"model": model, "optimizer": torch.optim.SGD([model.bias])})

    source, target = start(), start()
    source.parts["optimizer"].add_param_group({"params": source.parts["model"].weight, "lr": 2})
    way(source, target, tmp_path)
    _, added = target.parts["optimizer"].param_groups
    assert added["lr"] == 2 and added["params"][0] is target.parts["model"].weight


def test_pieces_whose_paths_print_alike_do_not_share_a_room():
    live = Snapshot.take({1: torch.zeros(3), "1": torch.ones(3)})
    rooms = {spec: torch.empty(3) for spec in live.list_piece_specs()}
    assert [piece.sum() for piece in live.clone_on_host(rooms).pieces] == [0, 3]
