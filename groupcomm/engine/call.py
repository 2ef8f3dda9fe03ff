"""One collective call, as the conductor sees it, and the checks that calls' arguments share."""

import operator
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from groupcomm.algorithms.trees import Tree
from groupcomm.core.messages import Admission, Failure, View
from groupcomm.core.names import check_name
from groupcomm.engine.program import Program, Run
from groupcomm.engine.routes import Routes
from groupcomm.errors import ArgumentError
from groupcomm.values.leaves import Array

Attempt = Generator[Run, None, None]


class Abort(Exception):
    """Raised in an attempt to make the call fail on every task."""

    def __init__(self, kind: str, tasks: Iterable[str] = (), details: Iterable[str] = ()) -> None:
        super().__init__(kind)
        self.failure = Failure(kind, tuple(tasks), tuple(details))


@dataclass(slots=True)
class Repeat:
    """A whole call as one program, for the next call with arrays of the same types and shapes.

    Its buffers are the result, the input and `extra`.
    """

    program: Program
    extra: Array | None = None
    shape: tuple[int, ...] | None = None  # of the result; None if this task gets none
    dtype: np.dtype[Any] | None = None
    rows: bool = False  # the result is a list of the array's rows
    kept: Array | None = None  # where the program leaves a copy of a result with no closing round
    sends_first: bool = False  # its data goes out before its guard has passed
    tag: int = 0
    epoch: int = 0
    returns_out: bool = False  # although the program gives this task no result
    staging: Array | None = None  # stands in for an `out` that is also the input
    pick: str = ""


class Call:
    """The arguments are checked when it is made. It may then be attempted in several views."""

    kind = ""
    signature = ""  # what all tasks must agree on, in words
    admission: Admission | None = None
    # The whole result, set by an attempt whose end proves that every task made the same call.
    # Such a call needs no closing round: whoever returns keeps a copy for the others.
    shortcut: Array | None = None

    def attempt(self, routes: Routes) -> Attempt:
        """Run until this task holds its result. Inputs must be left as they are."""
        raise NotImplementedError

    def closing(self, routes: Routes) -> Program | None:
        return routes.closing() if self.shortcut is None else None

    def finish(self) -> Any:
        """The call has committed: hand over the result."""

    def repeat(self, routes: Routes) -> Repeat | None:
        """A program that does what the last attempt did, where one can."""


@dataclass(frozen=True)
class Root:
    """A call's root and, for a configured operator, the operator whose edges the data follows."""

    task: str
    operator: str = ""

    def __str__(self) -> str:
        return f"operator={self.operator}" if self.operator else f"root={self.task}"

    def rank(self, routes: Routes) -> int:
        if self.task not in routes.view.ranks:
            raise Abort("root_lost", [self.task])
        return routes.view.ranks[self.task]

    def configured_tree(self, routes: Routes) -> Tree | None:
        self.rank(routes)
        topology = routes.view.operators.get(self.operator)
        return (
            routes.configured_tree(topology)
            if topology and topology.spec.topology != "auto"
            else None
        )

    def tree(self, routes: Routes, nbytes: int) -> Tree:
        return self.configured_tree(routes) or routes.tree(self.rank(routes), nbytes)

    def star(self, routes: Routes) -> Tree:
        """For data that differs by task, which passing on would not make smaller."""
        return self.configured_tree(routes) or routes.named_tree("flat", self.rank(routes))


class RootedCall(Call):
    root: Root

    def closing(self, routes: Routes) -> Program:
        return routes.closing(self.root.configured_tree(routes))


def read_root(view: View, root: object) -> Root:
    return root if isinstance(root, Root) else Root(read_task(view, "root", root))


def read_task(view: View, what: str, task: Any) -> str:
    """A rank's name. A name is not checked against the members: its task may just have died."""
    if isinstance(task, str):
        return check_name(what, task)
    if isinstance(task, bool) or not hasattr(task, "__index__"):
        raise ArgumentError(f"{what} must be a rank or a task's name, not {task!r:.200}")
    if not 0 <= operator.index(task) < len(view.names):
        raise ArgumentError(f"{what}={task} is no rank in a group of {len(view.names)}")
    return view.names[operator.index(task)]


def read_order(view: View, order: Any) -> list[str]:
    if isinstance(order, str) or not isinstance(order, Iterable):
        raise ArgumentError(f"order must list ranks or tasks' names, not {order!r:.200}")
    names = [read_task(view, "order", task) for task in order]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ArgumentError(f"order names {twice} more than once")
    return names
