"""Picks each collective's algorithm in one view, and compiles this task's part in it once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from groupcomm.algorithms import cost_model, moves, reductions, regional
from groupcomm.algorithms.cost_model import Placement
from groupcomm.algorithms.schedule import Schedule
from groupcomm.algorithms.trees import Tree
from groupcomm.collectives.engine import Engine, Kind, Operation
from groupcomm.collectives.program import Program, compile_schedule
from groupcomm.protocol.messages import View

T = TypeVar("T")

ARENA_BYTES = 2 << 20
_FOLD_SPACE_BYTES = 16 << 20
_WINDOW_BYTES, _MOST_SLICES = 16 << 20, 64
_SHORT_WINDOW = 2  # it stays in the cache, and is enough where data flows only one way
_DIRECT_BYTES = 128 << 10  # below this, a system call costs more than the copy that it spares
_CACHED_RANKS = 1 << 18  # a tree or a program takes memory in proportion to the group's size
_SHORTCUT_BYTES = {cost_model.MEMORY: 16 << 10, cost_model.NETWORK: 512 << 10}
_EAGER_BYTES = {cost_model.MEMORY: 4 << 10, cost_model.NETWORK: 32 << 10}


@dataclass(frozen=True)
class Tuning:
    """Settings that must be the same on every task, and so are part of every call's signature."""

    algorithms: tuple[str, ...] = ()
    slice_bytes: int = 256 << 10
    shortcut_bytes: int = 0  # what all tasks together may keep; by default, as suits the medium

    def forced(self, among: tuple[str, ...]) -> str | None:
        """Return the algorithm of this kind that the user has chosen, if any."""
        return next((name for name in self.algorithms if name in among), None)


class Root(NamedTuple):
    """A call's root and, for a configured operator, the operator whose edges the data follows."""

    task: str
    operator: str = ""

    def __str__(self) -> str:
        return f"operator={self.operator}" if self.operator else f"root={self.task}"


def place(view: View) -> Placement:
    """Return where the view's ranks are."""
    regions = [
        regional.RegionHosts(view.by_host({*each.tasks} - {*each.slow}), view.by_host(each.slow))
        for each in view.regions
    ]
    hosts = view.by_host(view.names, by_machine=False)
    return Placement(hosts, regional.among(regions, range(len(view.members))))


class Planner:
    """Gives the engine its programs. A *route* is a root's rank or, above those, an operator."""

    def __init__(self, view: View, task: str, tuning: Tuning, engine: Engine) -> None:
        self.view, self.task, self.tuning, self.engine = view, task, tuning, engine
        self.rank, self.size = view.ranks[task], len(view.members)
        self._operators = [None, *(view.operators[name] for name in sorted(view.operators))]
        self.routes: dict[str | Root, int] = dict(view.ranks.items())
        for number, topology in enumerate(self._operators):
            if topology and (root := topology.spec.root) in view.ranks:
                self.routes[Root(root, topology.operator)] = number * self.size + view.ranks[root]
        self.placement = place(view)
        # What a round sends must fit in half the arena, and what it folds in bounded space.
        fits, crowd = _FOLD_SPACE_BYTES // self.size, self.placement.crowd
        if crowd > 1:
            fits = min(fits, ARENA_BYTES // 2 // crowd)
        self.slice_bytes = max(64, min(tuning.slice_bytes, fits) // 64 * 64)
        # Between machines, tasks that wait for each other's slices need many to fill a long link.
        is_apart = len({member.contact.host for member in view.members}) > 1
        longest = min(_MOST_SLICES, _WINDOW_BYTES // self.slice_bytes)
        self.window = max(_SHORT_WINDOW, longest * is_apart)
        # Every task may send the driver a result that it kept, so their sum is what is bounded.
        together = tuning.shortcut_bytes or _SHORTCUT_BYTES[self.placement.medium]
        self.shortcut_bytes = max(1, together // self.size)
        # A value that is no longer than this travels in one message with its description.
        self.eager_bytes = min(self.slice_bytes, _EAGER_BYTES[self.placement.medium])
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gives, which is called once for each key."""
        found: T | None = self._cache.get(key)
        if found is None:
            if len(self._cache) >= _CACHED_RANKS // (self.size + 64):
                self._cache.clear()
            found = self._cache[key] = make()
        return found

    def compile(
        self, name: str, key: Hashable, schedule: Callable[[], Schedule], **options: int
    ) -> Program:
        """Return the program of an algorithm. `key` must tell its schedule from all others."""
        options = {"window": self.window, "contributors": self.size, **options}
        return self.cached(
            (name, key), lambda: compile_schedule(name, schedule(), self.slice_bytes, **options)
        )

    def step(self, kind: Kind, value: Any, program: Program = None, **arguments: Any) -> Operation:
        """Return an operation that is part of a call, with its own program if one is given."""
        root = self.rank if kind in (Kind.BROADCAST, Kind.GATHER) else None
        step = self.engine.operation(kind, value, None, None, root, None, None, None)
        step.whole = False
        if program is not None:
            step.programs = lambda *_: program
        for name, argument in arguments.items():
            setattr(step, name, argument)
        step.given_out = step.out
        return step

    def program(self, kind: int, route: int, size_class: int, variant: int) -> Program:
        """Return the program for less than 2 ** `size_class` bytes.

        In a reduction, `variant` is set for 16-bit floats. In a broadcast, it is set on a root
        that needs no copy of its own.
        """
        rank, size, nbytes = self.rank, self.size, 1 << size_class >> 1
        match kind:
            case Kind.ALLREDUCE:
                return self._allreduce(nbytes, one_fold=bool(variant))
            case Kind.REDUCE:
                return self.reduce(self.reduce_tree(route, nbytes, one_fold=bool(variant)))
            case Kind.REDUCE_SCATTER:
                name, schedule = self.cached(
                    (kind, variant),
                    lambda: cost_model.reduce_scatter(rank, self.placement, one_fold=bool(variant)),
                )
                return self.compile(name, kind, lambda: schedule, shares=size)
            case Kind.BROADCAST:
                copies = not variant and route < size
                return self.broadcast(self.tree(route, nbytes), copy_at_root=copies)
            case Kind.SCATTER | Kind.GATHER:
                tree, move = (
                    self.star(route),
                    moves.gather if kind == Kind.GATHER else moves.scatter,
                )
                return self.compile(
                    tree.name, (kind, tree), lambda: move(rank, tree), direct_bytes=_DIRECT_BYTES
                )
            case Kind.ALLGATHER:
                name, schedule = self.cached(
                    kind, lambda: cost_model.allgather(rank, self.placement)
                )
                return self.compile(name, kind, lambda: schedule, direct_bytes=_DIRECT_BYTES)
            case Kind.ALLTOALL:
                return self.compile(
                    "direct", kind, lambda: moves.alltoall(rank, size), direct_bytes=_DIRECT_BYTES
                )
        return self._closing(self.configured_tree(route))

    def broadcast(self, tree: Tree, *, copy_at_root: bool) -> Program:
        """Return the program that moves a value down a tree."""
        return self.compile(
            tree.name,
            (Kind.BROADCAST, tree, copy_at_root),
            lambda: moves.broadcast(self.rank, tree, copy_at_root=copy_at_root),
            window=_SHORT_WINDOW,
            direct_bytes=_DIRECT_BYTES,
        )

    def reduce(self, tree: Tree, *, root_contributes: bool = True) -> Program:
        """Return the program that folds arrays up a tree."""
        return self.compile(
            tree.name,
            (Kind.REDUCE, tree, root_contributes),
            lambda: reductions.reduce(self.rank, tree, root_contributes=root_contributes),
            window=_SHORT_WINDOW,
            contributors=self.size - (not root_contributes),
        )

    def _allreduce(self, nbytes: int, *, one_fold: bool) -> Program:
        forced, regions = self.tuning.forced(cost_model.ALLREDUCES), self.placement.regions
        if regions and not (forced or one_fold):
            pipeline = regional.Pipeline.suiting(regions, nbytes, self.slice_bytes)
            return self.compile(
                regional.NAME,
                (Kind.ALLREDUCE, pipeline),
                lambda: regional.allreduce(self.rank, regions, pipeline),
                shares=pipeline.waves * pipeline.width,
            )
        name = forced or cost_model.pick_allreduce(self.placement, nbytes, one_fold=one_fold)
        schedule, shares = self.cached(
            name, lambda: cost_model.allreduce(name, self.rank, self.placement)
        )
        return self.compile(name, Kind.ALLREDUCE, lambda: schedule, shares=shares)

    def _closing(self, along: Tree | None) -> Program:
        def schedule() -> Schedule:
            if along:
                return reductions.up_and_down(self.rank, along)
            return cost_model.closing(self.rank, self.placement)

        return self.compile("closing", along, schedule)

    def reduce_tree(self, route: int, nbytes: int, *, one_fold: bool) -> Tree:
        """Return the tree for a reduce. With `one_fold`, no partial result is stored."""
        return self.star(route) if one_fold else self.tree(route, nbytes, folds=True)

    def tree(self, route: int, nbytes: int, *, folds: bool = False) -> Tree:
        """Return the tree for a broadcast of this size or, if it `folds`, for a reduce."""
        forced = self.tuning.forced(cost_model.TREES)
        name = forced or cost_model.pick_tree(self.placement, nbytes, self.slice_bytes, folds=folds)
        fitted = None if forced else self.fitted_tree(route, nbytes)
        return self.configured_tree(route) or fitted or self.named_tree(name, route)

    def fitted_tree(self, route: int, nbytes: int) -> Tree | None:
        """Return the tree that follows the regions, if there are any."""
        root, regions = route % self.size, self.placement.regions
        if not regions:
            return None
        key = "tree", regional.NAME, root, nbytes >= regional.CHAIN_BYTES
        return self.cached(key, lambda: regional.tree(regions, root, nbytes))

    def star(self, route: int) -> Tree:
        """Return a flat tree, for data that differs by task and gains nothing from forwarding."""
        return self.configured_tree(route) or self.named_tree("flat", route)

    def named_tree(self, name: str, route: int) -> Tree:
        """Return one of the cost model's trees, from the route's root."""
        root = route % self.size
        return self.cached(
            ("tree", name, root), lambda: cost_model.tree(name, root, self.placement)
        )

    def configured_tree(self, route: int) -> Tree | None:
        """Return the tree of an operator that the job gives a fixed shape."""
        topology = self._operators[route // self.size]
        if not topology or topology.spec.topology == "auto":
            return None
        ranks, spec = self.view.ranks, topology.spec

        def make() -> Tree:
            parents = {ranks[task]: ranks[parent] for task, parent in topology.parents.items()}
            return Tree(spec.topology, [ranks[spec.root], *parents], parents)

        return self.cached(("operator", topology.operator), make)
