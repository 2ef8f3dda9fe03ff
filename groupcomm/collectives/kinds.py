"""Maps each kind of operation to the `Call` that runs it in Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

from groupcomm.collectives.call import Call, NativeCall
from groupcomm.collectives.engine import Kind, Operation
from groupcomm.collectives.movement import Alltoall, Gather, MoveCall, Scatter
from groupcomm.collectives.reduce import ReduceCall, ReduceScatter

MakeCall = Callable[[Operation, str], Call]  # from the operation and this task's name

_CALLS: dict[int, MakeCall] = {
    Kind.ALLREDUCE: ReduceCall,
    Kind.REDUCE: ReduceCall,
    Kind.REDUCE_SCATTER: ReduceScatter,
    Kind.VOTE: NativeCall,
    Kind.BROADCAST: MoveCall,
    Kind.SCATTER: Scatter,
    Kind.GATHER: Gather,
    Kind.ALLGATHER: MoveCall,
    Kind.ALLTOALL: Alltoall,
    Kind.BARRIER: NativeCall,
}


def make_call(operation: Operation, task: str) -> Call:
    """Check the operation's arguments, and return its call."""
    make: MakeCall = _CALLS.get(operation.kind) or operation.argument
    return make(operation, task)


def custom(make: MakeCall, kind: Kind, argument: Any = None) -> MakeCall:
    """Return the argument of a custom operation. `make` receives the operation as this `kind`."""

    def convert(operation: Operation, task: str) -> Call:
        operation.kind, operation.argument = kind, argument
        return make(operation, task)

    return convert


def refusal(error: Exception) -> MakeCall:
    """Return the argument of a custom operation that takes a call's number, and fails on all."""
    return partial(_refuse, error)


def _refuse(error: Exception, *_: object) -> Call:
    raise error
