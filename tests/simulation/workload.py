"""The calls that simulated tasks make, and the right result of each for any set of members."""

import operator

import numpy as np

from groupcomm.collectives.engine import Kind
from groupcomm.collectives.kinds import custom
from groupcomm.collectives.operator_reduce import NO_VALUE, OperatorReduce
from groupcomm.collectives.planner import Root
from groupcomm.collectives.safe_point import EngineCall
from groupcomm.config.job import GroupSpec, Job, OperatorSpec

JOB = Job(
    {
        "default": GroupSpec(
            operators={
                "down": OperatorSpec("scatter", "w0", "tree"),
                "up": OperatorSpec("reduce", "w0", "tree"),
            }
        )
    }
)
KINDS = [
    *["small allreduce"] * 4,
    *("allreduce", "in place", "function", "barrier", "broadcast", "scatter", "gather", "reduce"),
    *("allgather", "alltoall", "reduce_scatter", "tree scatter", "tree reduce"),
    *("mismatch", "bad argument"),
]
ITEMS = 11


def share(name, step, length):
    """A sum of these names its contributors, and the step."""
    return np.arange(length) + (1 << 8 + 3 * int(name[1:])) + step


def ragged(name, step):
    """Now and then one task's shape changes, which the others cannot know."""
    return 6 + (name == "w1" and step % 3 == 2)


def make_request(kind, step, name, view):
    value, odd = share(name, step, 2 if kind == "small allreduce" else 20), name == view.names[-1]
    up, offer = custom(OperatorReduce, Kind.REDUCE, "sum"), NO_VALUE if name == "w0" else value
    engine_kind, value, out, argument, root = {
        "small allreduce": (Kind.ALLREDUCE, value, None, "sum", None),
        "allreduce": (Kind.ALLREDUCE, value, None, "sum", None),
        "in place": (Kind.ALLREDUCE, value, value, "sum", None),
        "function": (Kind.ALLREDUCE, [name], None, operator.add, None),
        "barrier": (Kind.BARRIER, None, None, None, None),
        "broadcast": (Kind.BROADCAST, share(name, step, 20 + step // 2), None, None, 0),
        "scatter": (Kind.SCATTER, np.arange(ITEMS), None, None, 0),
        "gather": (Kind.GATHER, value, None, None, 0),
        "reduce": (Kind.REDUCE, value, None, "sum", 0),
        "allgather": (Kind.ALLGATHER, share(name, step, ragged(name, step)), None, None, None),
        "alltoall": (Kind.ALLTOALL, [(name, peer) for peer in view.names], None, None, None),
        "reduce_scatter": (Kind.REDUCE_SCATTER, value, None, "sum", None),
        "tree scatter": (Kind.SCATTER, list(range(ITEMS)), None, None, Root("w0", "down")),
        "tree reduce": (Kind.CUSTOM, offer, None, up, Root("w0", "up")),
        "mismatch": (Kind.BROADCAST, value, None, None, name if odd else 0),
        "bad argument": (Kind.ALLREDUCE, value, None, "nonsense" if odd else "sum", None),
    }[kind]
    return EngineCall(engine_kind, value, out, argument, root, on_failure=None)


def expected(kind, step, name, members, entry):
    """For a call that returned with `members`, and was entered with `entry`."""
    rank, root = members.index(name), entry[0]
    shares = [share(member, step, 2 if kind == "small allreduce" else 20) for member in members]
    if kind in ("broadcast", "scatter", "gather", "reduce"):
        assert root in members
    if kind in ("mismatch", "bad argument"):
        assert entry[-1] not in members or (kind == "mismatch" and len(members) == 1)
    match kind:
        case "small allreduce" | "allreduce" | "in place" | "bad argument":
            return sum(shares)
        case "function":
            return list(members)
        case "broadcast":
            return share(root, step, 20 + step // 2)
        case "mismatch":
            return shares[0]
        case "scatter":
            return np.array_split(np.arange(ITEMS), len(members))[rank]
        case "gather":
            return shares if name == root else None
        case "reduce":
            return sum(shares) if name == root else None
        case "allgather":
            return np.concatenate([share(m, step, ragged(m, step)) for m in members])
        case "alltoall":
            return [(member, name) for member in members]
        case "reduce_scatter":
            return np.array_split(sum(shares), len(members))[rank]
        case "tree scatter":
            takers = [member for member in members if member != "w0"]
            parts = dict(zip(takers, np.array_split(range(ITEMS), len(takers)), strict=True))
            return list(parts.get(name, []))
        case "tree reduce":
            return sum(shares) - shares[rank] if name == "w0" else None
    return None
