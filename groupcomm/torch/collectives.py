"""torch.distributed's collectives, in terms of a group's.

A call whose arguments have a place for each rank cannot heal, so it raises on a loss.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from groupcomm.errors import RootLost
from groupcomm.torch import sparse
from groupcomm.torch.staging import Staging
from groupcomm.torch.work import Work
from groupcomm.worker.group import Group

_OPS = {"AVG": "mean", "PRODUCT": "prod", "BAND": "and", "BOR": "or", "BXOR": "xor"}
# These modules call a process group through C++ only to make DDP's replicas alike.
_DDP_MODULES = ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _op(opts: Any) -> str:
    """`opts` may also be missing, or a bare ReduceOp."""
    op = getattr(opts, "reduceOp", opts)
    name: str = "SUM" if op is None else getattr(op, "op", op).name
    return _OPS.get(name, name.lower())


def _root(opts: Any) -> int:
    root: int = getattr(opts, "rootRank", opts or 0)
    return root


def _called_by_ddp() -> bool:
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_globals.get("__name__") in _DDP_MODULES


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _bare(tensors: list[Tensor]) -> Any:
    """One tensor alone takes the fastest path."""
    return tensors[0] if len(tensors) == 1 else tensors


class Collectives:
    """The methods have torch's names and arguments."""

    group: Group

    def _call(
        self,
        name: str,
        opts: Any,
        results: list[Tensor],
        finish: Callable[[Any], object],
        *arguments: Any,
        **keywords: Any,
    ) -> Work:
        raise NotImplementedError

    def _staged(
        self, name: str, opts: Any, results: list[Tensor], stage: Staging, *rest: Any, **more: Any
    ) -> Work:
        return self._call(name, opts, results, lambda _: stage.deliver(), *rest, **more)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors, op = _listed(tensors), _op(opts)
        if tensors[0].is_sparse and len(tensors) == 1 and op in ("sum", "mean"):

            def finish(gathered: list[sparse.Entries]) -> None:
                with torch.no_grad():
                    tensors[0].copy_(sparse.add_up(gathered, mean=op == "mean"))

            return self._call("allgather", opts, tensors, finish, sparse.entries_of(tensors[0]))
        stage = Staging()
        value = _bare([stage.update(tensor) for tensor in tensors])
        return self._staged("allreduce", opts, tensors, stage, value, op, out=value)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors, stage = _listed(tensors), Staging()
        value = _bare([stage.update(tensor) for tensor in tensors])
        return self._staged(
            "reduce", opts, tensors, stage, value, _op(opts), root=_root(opts), out=value
        )

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensors, stage, root = _listed(tensors), Staging(), _root(opts)
        value = _bare([stage.update(tensor) for tensor in tensors])
        if not _called_by_ddp():
            return self._staged("broadcast", opts, tensors, stage, value, root=root, out=value)
        while True:
            try:
                return self._staged("broadcast", None, tensors, stage, value, root=root, out=value)
            except RootLost:
                root = 0  # any replica will do

    def barrier(self, opts: Any = None) -> Work:
        return self._call("barrier", opts, [], lambda _: None)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        (tensor,), stage = _listed(inputs), Staging()
        results = outputs if isinstance(outputs[0], Tensor) else outputs[0]
        if _called_by_ddp():

            def finish(gathered: list[Tensor]) -> None:
                # DDP compares its count of parameters with everyone's, and the lost ones agree.
                for result, value in zip(
                    results, [*gathered, *[tensor] * len(results)], strict=False
                ):
                    result.copy_(value)

            return self._call("allgather", None, results, finish, stage.read(tensor))
        out = [stage.write(result) for result in results]
        return self._per_rank("allgather", opts, results, stage, stage.read(tensor), out=out)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        stage = Staging()
        value = [stage.read(tensor) for tensor in inputs]
        out = [[stage.write(result) for result in row] for row in outputs]
        results = [result for row in outputs for result in row]
        return self._per_rank("allgather", opts, results, stage, value, out=out)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        stage = Staging()
        value = [stage.read(tensor).reshape(-1) for tensor in inputs]
        shares = [stage.write(output).view(-1).tensor_split(self.group.size) for output in outputs]
        out = list(zip(*shares, strict=True))
        return self._per_rank("allgather", opts, outputs, stage, value, out=out)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        (tensor,), stage = inputs, Staging()
        results = outputs[0] if outputs else []
        out = [stage.write(result) for result in results] or None
        return self._per_rank(
            "gather", opts, results, stage, stage.read(tensor), root=_root(opts), out=out
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        stage = Staging()
        items = [stage.read(tensor) for tensor in inputs[0]] if inputs else None
        out = [stage.write(output) for output in outputs]
        return self._per_rank("scatter", opts, outputs, stage, items, root=_root(opts), out=out)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        (output,), (tensors,) = outputs, inputs
        if len({tensor.shape for tensor in tensors}) == 1:
            return self.reduce_scatter_single(output, torch.stack(tensors), opts)
        value = [Staging().read(tensor) for tensor in tensors]

        def finish(share: list[Tensor]) -> None:
            (tensor,) = share
            output.data.copy_(tensor.view(output.shape))

        return self._call(
            "reduce_scatter", opts, outputs, finish, value, _op(opts), on_failure="raise"
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        stage = Staging()
        value, out = stage.read(tensor).reshape(-1), stage.write(output).view(-1)
        return self._per_rank("reduce_scatter", opts, [output], stage, value, _op(opts), out=out)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        rows = [Staging().read(tensor).reshape(self.group.size, -1) for tensor in inputs]

        def finish(share: dict[int, Tensor]) -> None:
            for output, row in zip(outputs, share.values(), strict=True):
                output.data.copy_(row.view(output.shape))

        value = dict(enumerate(rows))
        return self._call(
            "reduce_scatter", opts, outputs, finish, value, _op(opts), on_failure="raise"
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        stage = Staging()
        values = [stage.read(tensor).reshape(-1) for tensor in inputs]
        out = [stage.write(output).view(-1) for output in outputs]
        return self._per_rank("alltoall", opts, outputs, stage, values, out=out)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        def cut(whole: Tensor, sizes: list[int]) -> list[Tensor]:
            parts = whole.split_with_sizes(sizes) if sizes else whole.tensor_split(self.group.size)
            return [part.reshape(-1) for part in parts]

        stage = Staging()
        values, out = cut(stage.read(tensor), input_sizes), cut(stage.write(output), output_sizes)
        return self._per_rank("alltoall", opts, [output], stage, values, out=out)

    def _per_rank(self, *call: Any, **keywords: Any) -> Work:
        return self._staged(*call, **keywords, on_failure="raise")

    # The names that parts of torch still use
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
