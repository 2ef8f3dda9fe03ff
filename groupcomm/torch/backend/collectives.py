"""torch.distributed's collectives, in terms of a group's.

A call whose arguments have a place for each rank cannot heal, so it raises on a loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from groupcomm.errors import RootLost
from groupcomm.group import Group
from groupcomm.integration import flat_array
from groupcomm.torch import scope
from groupcomm.torch.backend import sparse
from groupcomm.torch.backend.staging import HostStaging
from groupcomm.torch.backend.work import Work

# Takes the call's result, and the number of tasks that it is made of. None if that is in place.
Finish = Callable[[Any, int], object] | None
Outcome = Work | None  # as with NCCL, a call whose options ask it to block may give no handle
_SUM = ReduceOp.SUM
_RENAMED = {"AVG": "mean", "PRODUCT": "prod", "BAND": "and", "BOR": "or", "BXOR": "xor"}
_OPS = {
    op.value: _RENAMED.get(name, name.lower())
    for name, op in ReduceOp.RedOpType.__members__.items()
}


def _op(opts: Any) -> str:
    """`opts` may also be missing, or a bare ReduceOp."""
    op = getattr(opts, "reduceOp", opts)
    return "sum" if op is None or op == _SUM else _OPS[getattr(op, "op", op).value]


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _bare(tensors: list[Tensor]) -> Any:
    """One tensor alone takes the fastest path."""
    return tensors[0] if len(tensors) == 1 else tensors


def _delivering(stage: HostStaging) -> Finish:
    return (lambda *_: stage.deliver()) if stage.has_returns else None


class _Reduction:
    """An op as the engine runs it. An integer AVG is a wide sum, divided and rounded towards 0."""

    def __init__(self, opts: Any, tensor: Tensor) -> None:
        self.op = _op(opts)
        self.is_sum = self.op == "sum"
        self.dtype: torch.dtype | None = None
        if self.op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
            self.op, self.dtype = "sum", torch.int64

    def finishing(self, stage: HostStaging, totals: Sequence[Tensor]) -> Finish:
        def finish(result: Any, contributors: int) -> None:
            if result is not None:  # the other ranks of a `reduce` keep their input
                for total in totals if self.dtype else ():
                    total.div_(contributors, rounding_mode="trunc")
                stage.deliver()

        return finish if stage.has_returns else None


class TorchCollectives:
    """The methods have torch's names and arguments."""

    group: Group

    def _call(
        self,
        name: str,
        opts: Any,
        results: list[Tensor],
        finish: Finish,
        value: Any = None,
        out: Any = None,
        op: str | None = None,
        root: Any = None,
        on_failure: str | None = None,
    ) -> Outcome:
        raise NotImplementedError

    def _stage(self) -> HostStaging:
        raise NotImplementedError

    def _root(self, call: str, opts: Any) -> Any:
        """The rank or the name of the call's root."""
        raise NotImplementedError

    def check_places(self, call: str, places: float) -> None:
        """Refuse a call whose buffers are for another number of ranks, if the group has changed."""
        raise NotImplementedError

    def _per_rank(self, *call: Any, **keywords: Any) -> Outcome:
        return self._call(*call, **{**keywords, "on_failure": "raise"})

    def allreduce(self, tensors: Any, opts: Any = None) -> Outcome:
        tensors = tensors if type(tensors) is list else _listed(tensors)
        array = flat_array(tensors[0]) if len(tensors) == 1 else None
        if array is not None and (op := _op(opts)) != "mean":
            return self._call("allreduce", opts, tensors, None, array, array, op)
        reduction = _Reduction(opts, tensors[0])
        if tensors[0].is_sparse and len(tensors) == 1 and reduction.op in ("sum", "mean"):

            def add_up(gathered: list[sparse.Entries], _: int) -> None:
                with torch.no_grad():
                    tensors[0].copy_(sparse.add_up(gathered, mean=not reduction.is_sum))

            return self._call("allgather", opts, tensors, add_up, sparse.entries_of(tensors[0]))
        stage = self._stage()
        values = [stage.update(tensor, reduction.dtype) for tensor in tensors]
        value, finish = _bare(values), reduction.finishing(stage, values)
        return self._call("allreduce", opts, tensors, finish, value, value, reduction.op)

    allreduce_coalesced = allreduce

    def sum_into(self, outputs: list[Tensor], inputs: list[Tensor], *, async_op: bool) -> Outcome:
        """Sum host tensors into others. That spares the copies that a flat bucket would need."""
        opts = torch.distributed.AllreduceOptions() if async_op else None
        return self._call("allreduce", opts, outputs, None, inputs, outputs, "sum")

    def reduce(self, tensors: Any, opts: Any = None) -> Outcome:
        tensors, stage, root = _listed(tensors), self._stage(), self._root("reduce", opts)
        reduction = _Reduction(opts, tensors[0])
        values = [stage.update(tensor, reduction.dtype) for tensor in tensors]
        value, finish = _bare(values), reduction.finishing(stage, values)
        return self._call("reduce", opts, tensors, finish, value, value, reduction.op, root)

    def broadcast(self, tensors: Any, opts: Any = None) -> Outcome:
        tensors, stage, root = _listed(tensors), self._stage(), self._root("broadcast", opts)
        value = flat_array(tensors[0]) if len(tensors) == 1 else None
        value = _bare([stage.update(tensor) for tensor in tensors]) if value is None else value
        finish = _delivering(stage)
        if not scope.current.get().replicas:
            return self._call("broadcast", opts, tensors, finish, value, root=root, out=value)
        while True:
            try:
                return self._call("broadcast", None, tensors, finish, value, root=root, out=value)
            except RootLost:
                root = 0  # any replica will do

    def barrier(self, opts: Any = None) -> Outcome:
        return self._call("barrier", opts, [], None)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Outcome:
        (tensor,), stage = _listed(inputs), self._stage()
        results = outputs if isinstance(outputs[0], Tensor) else outputs[0]
        value = stage.read(tensor)
        if scope.current.get().replicas:

            def pad(gathered: list[Tensor], _: int) -> None:
                # DDP compares its count of parameters with everyone's, and the lost ones agree.
                for result, row in zip(results, [*gathered, *[value] * len(results)], strict=False):
                    result.copy_(row.view(result.shape))

            return self._call("allgather", None, results, pad, value)
        self.check_places("all_gather", len(results))
        out = [stage.write(result) for result in results]
        return self._per_rank("allgather", opts, results, _delivering(stage), value, out=out)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Outcome:
        self.check_places("all_gather_coalesced", len(outputs))
        stage = self._stage()
        value = [stage.read(tensor) for tensor in inputs]
        out = [[stage.write(result) for result in row] for row in outputs]
        results = [result for row in outputs for result in row]
        return self._per_rank("allgather", opts, results, _delivering(stage), value, out=out)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Outcome:
        size, length = self.group.size, tensor.numel()
        if output.numel() != size * length:  # which is refused there
            return self.all_gather_single_coalesced([output], [tensor], opts)
        stage = self._stage()
        value, out = stage.read(tensor), stage.write(output).view(size, length)
        return self._per_rank("allgather", opts, [output], _delivering(stage), value, out=out)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Outcome:
        self._check_ratios("all_gather_into_tensor", outputs, inputs)
        stage = self._stage()
        value = [stage.read(tensor) for tensor in inputs]
        shares = [stage.write(output).tensor_split(self.group.size) for output in outputs]
        out = list(zip(*shares, strict=True))
        return self._per_rank("allgather", opts, outputs, _delivering(stage), value, out=out)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Outcome:
        (tensor,), stage, root = inputs, self._stage(), self._root("gather", opts)
        if results := outputs[0] if outputs else []:
            self.check_places("gather", len(results))
        value, out = stage.read(tensor), [stage.write(result) for result in results] or None
        return self._per_rank(
            "gather", opts, results, _delivering(stage), value, root=root, out=out
        )

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Outcome:
        stage, root = self._stage(), self._root("scatter", opts)
        if items := [stage.read(tensor) for tensor in inputs[0]] if inputs else None:
            self.check_places("scatter", len(items))
        out, finish = [stage.write(output) for output in outputs], _delivering(stage)
        return self._per_rank("scatter", opts, outputs, finish, items, root=root, out=out)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Outcome:
        (output,), (tensors,), stage = outputs, inputs, self._stage()
        self.check_places("reduce_scatter", len(tensors))
        reduction = _Reduction(opts, output)
        if len({tensor.numel() for tensor in tensors}) == 1:
            whole = torch.cat([stage.copy(tensor, reduction.dtype) for tensor in tensors])
            return self._reduce_scatter_flat(output, whole, stage, reduction, opts)
        value = [stage.read(tensor, reduction.dtype) for tensor in tensors]
        return self._reduce_scatter_parts(outputs, value, stage, reduction, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Outcome:
        self._check_ratios("reduce_scatter_tensor", [tensor], [output])
        stage, reduction = self._stage(), _Reduction(opts, tensor)
        whole = stage.read(tensor, reduction.dtype)
        return self._reduce_scatter_flat(output, whole, stage, reduction, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Outcome:
        self._check_ratios("reduce_scatter_tensor", inputs, outputs)
        stage, reduction = self._stage(), _Reduction(opts, inputs[0])
        size = self.group.size
        rows = (stage.read(t, reduction.dtype).view(size, t.numel() // size) for t in inputs)
        return self._reduce_scatter_parts(outputs, dict(enumerate(rows)), stage, reduction, opts)

    def _reduce_scatter_flat(
        self, output: Tensor, whole: Tensor, stage: HostStaging, reduction: _Reduction, opts: Any
    ) -> Outcome:
        out = stage.write(output, reduction.dtype)
        finish = reduction.finishing(stage, [out])
        return self._per_rank("reduce_scatter", opts, [output], finish, whole, out, reduction.op)

    def _reduce_scatter_parts(
        self,
        outputs: list[Tensor],
        value: Any,
        stage: HostStaging,
        reduction: _Reduction,
        opts: Any,
    ) -> Outcome:
        """The engine takes no `out` for a list or a dict, so the shares are copied."""
        outs = [stage.write(output, reduction.dtype) for output in outputs]

        def finish(share: Any, contributors: int) -> None:
            parts = share.values() if isinstance(share, dict) else share
            for out, part in zip(outs, parts, strict=True):
                out.copy_(part.view(out.shape))
            if deliver := reduction.finishing(stage, outs):
                deliver(share, contributors)

        return self._per_rank("reduce_scatter", opts, outputs, finish, value, op=reduction.op)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Outcome:
        self.check_places("all_to_all", len(inputs))
        self.check_places("all_to_all", len(outputs))
        stage = self._stage()
        values = [stage.read(tensor) for tensor in inputs]
        out = [stage.write(output) for output in outputs]
        return self._per_rank("alltoall", opts, outputs, _delivering(stage), values, out=out)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Outcome:
        def cut(flat: Tensor, whole: Tensor, sizes: list[int]) -> list[Tensor]:
            size, rows = self.group.size, flat.view(whole.shape)
            self.check_places(
                "all_to_all_single", len(sizes) or (len(rows) if len(rows) % size else size)
            )
            parts = rows.split_with_sizes(sizes) if sizes else rows.tensor_split(size)
            return [part.view(-1) for part in parts]

        stage = self._stage()
        values = cut(stage.read(tensor), tensor, input_sizes)
        out = cut(stage.write(output), output, output_sizes)
        return self._per_rank("alltoall", opts, [output], _delivering(stage), values, out=out)

    def _check_ratios(self, call: str, wholes: list[Tensor], shares: list[Tensor]) -> None:
        for whole, share in zip(wholes, shares, strict=True):
            if share.numel():
                self.check_places(call, whole.numel() / share.numel())

    # The names that parts of torch still use
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
