"""The collectives' signatures, which blocking and non-blocking calls share."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

from groupcomm.collectives.compressed import CompressedAllreduce
from groupcomm.collectives.engine import Engine, Kind
from groupcomm.collectives.kinds import custom
from groupcomm.collectives.safe_point import PLAIN_SYNC, STAYING
from groupcomm.native import IS_COMPILED, native

Op = str | Callable[[Any, Any], Any]
Task = int | str
Method = TypeVar("Method", bound=Callable[..., Any])

# Looking a member up in its enum takes a tenth as long as a whole small call.
_ALLREDUCE, _REDUCE, _REDUCE_SCATTER = Kind.ALLREDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER
_BROADCAST, _SCATTER, _GATHER = Kind.BROADCAST, Kind.SCATTER, Kind.GATHER
_ALLGATHER, _ALLTOALL, _BARRIER = Kind.ALLGATHER, Kind.ALLTOALL, Kind.BARRIER
_AFTER_VALUE = "out", "op", "root", "weight", "timeout", "on_failure"  # as `_call` takes them


def guarded(method: Method) -> Method:
    """Make any error that the others do not share take the object's `_engine` out of its group.

    This covers the method's very first and last instructions too, which no `try` in it could.
    """
    return cast(Method, update_wrapper(native.Guard(method), method))


def passing_on(kind: Kind) -> Callable[[Method], Method]:
    """As `guarded`, for a method whose body only gives `_call` the arguments that it knows.

    The compiled engine then skips the body, unless there are other arguments.
    """

    def decorate(method: Method) -> Method:
        parameters = list(inspect.signature(method).parameters.values())[1:]
        positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        known = {each.name: each for each in parameters}
        order = ["", positional[0].name if positional else "", *_AFTER_VALUE]
        names = tuple(sys.intern(name) if name in known else None for name in order)
        defaults = kind, *(known[name].default if name else None for name in names[1:])
        places = bytes(order.index(each.name) for each in positional)
        required = sum(each.default is each.empty for each in positional)
        guard = native.Guard(method, names, defaults, places, required)
        return cast(Method, update_wrapper(guard, method))

    return decorate if IS_COMPILED else guarded


def voting_first(sync: Method) -> Method:
    """As `guarded`, for `sync`. With nothing to report, the compiled engine casts the vote itself.

    It gives any other result of the vote to `_sync(state, vote)`.
    """
    vote = Kind.VOTE, STAYING, None, PLAIN_SYNC, None, None, None, None
    guard = native.Guard(sync, vote=vote) if IS_COMPILED else native.Guard(sync)
    return cast(Method, update_wrapper(guard, sync))


class Collectives:
    """The collective calls. Each goes to the engine through `call`."""

    def __init__(self, engine: Engine, call: Callable[..., Any]) -> None:
        self._engine, self._call = engine, call

    @passing_on(_ALLREDUCE)
    def allreduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        weight: float | None = None,
        compress: str | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return every task's value folded into one, with the same bits on all."""
        if compress is None:
            return self._call(_ALLREDUCE, value, out, op, None, weight, timeout, on_failure)
        coded = custom(partial(CompressedAllreduce, compress=compress), _ALLREDUCE, op)
        return self._call(Kind.CUSTOM, value, out, coded, None, weight, timeout, on_failure)

    @passing_on(_REDUCE)
    def reduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        root: Task = 0,
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return the folded value at the root, and None elsewhere."""
        return self._call(_REDUCE, value, out, op, root, weight, timeout, on_failure)

    @passing_on(_BROADCAST)
    def broadcast(
        self,
        value: Any = None,
        *,
        root: Task = 0,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return the root's value. Other tasks need not give one, or know its shape."""
        return self._call(_BROADCAST, value, out, None, root, None, timeout, on_failure)

    @passing_on(_SCATTER)
    def scatter(
        self,
        items: Any = None,
        *,
        root: Task = 0,
        counts: Iterable[int] | None = None,
        order: Iterable[Task] | None = None,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return a contiguous share of the root's items, an even one unless `counts` are given."""
        cuts = None if counts is None and order is None else (counts, order)
        return self._call(_SCATTER, items, out, cuts, root, None, timeout, on_failure)

    @passing_on(_GATHER)
    def gather(
        self,
        value: Any,
        *,
        root: Task = 0,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return the values in rank order at the root, and None elsewhere."""
        return self._call(_GATHER, value, out, None, root, None, timeout, on_failure)

    @passing_on(_ALLGATHER)
    def allgather(
        self,
        value: Any,
        *,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return every task's value, in rank order."""
        return self._call(_ALLGATHER, value, out, None, None, None, timeout, on_failure)

    @passing_on(_REDUCE_SCATTER)
    def reduce_scatter(
        self,
        value: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Return this task's share, as `scatter` cuts it, of the folded value."""
        return self._call(_REDUCE_SCATTER, value, out, op, None, None, timeout, on_failure)

    @passing_on(_ALLTOALL)
    def alltoall(
        self,
        values: Any,
        *,
        out: Any = None,
        timeout: float | None = None,
        on_failure: str | None = None,
    ) -> Any:
        """Send `values[i]` to rank i, and return what each rank sent here."""
        return self._call(_ALLTOALL, values, out, None, None, None, timeout, on_failure)

    @passing_on(_BARRIER)
    def barrier(self, *, timeout: float | None = None, on_failure: str | None = None) -> Any:
        """Return once every member has called it."""
        return self._call(_BARRIER, None, None, None, None, None, timeout, on_failure)
