"""The engine's reference in Python against the C extension, alone and in one group."""

import hashlib
import importlib
import random
import signal
import sys
from collections import OrderedDict

import numpy as np
import pytest

from groupcomm.algorithms.cost_model import ALLREDUCES, TREES
from tests.cluster import caught, die, hear, on_machine, tell

# For each rank, whether it has the extension.
NATIVE, REFERENCE, MIXED = (True,) * 3, (False,) * 3, (True, False, True)
DTYPES = "bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64"


def join_without_the_extension(**arguments):
    """The process was forked with the package loaded, so it imports the package anew."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "groupcomm"]:
        del sys.modules[name]
    sys.modules["groupcomm._native"] = None
    return importlib.import_module("groupcomm").join(**arguments)


def engine():
    return importlib.import_module("groupcomm.native").native


def start(cluster, compiled, work, name="default", hosts=None):
    def checked(group):
        assert (engine().__name__ == "groupcomm._native") == compiled[group.rank]
        return work(group)

    joins = {True: {}, False: {"join": join_without_the_extension}}
    labels = [on_machine(host) for host in hosts] if hosts else [{}] * len(compiled)
    options = {"group": name, "min_tasks": len(compiled)}
    return [
        cluster.spawn(f"w{rank}", checked, labels[rank], **options, **joins[has_it])
        for rank, has_it in enumerate(compiled)
    ]


def run(cluster, compiled, work, name="default", hosts=None):
    return [worker.result() for worker in start(cluster, compiled, work, name, hosts)]


def bits(value):
    """The value in a form that is equal only if all types and bits are."""
    if isinstance(value, dict):
        return type(value).__name__, [(bits(key), bits(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [bits(part) for part in value]
    if isinstance(value, np.ndarray | np.generic):
        digest = hashlib.sha256(value.tobytes()).digest()
        return type(value).__name__, str(value.dtype), value.shape, digest
    if hasattr(value, "numpy"):
        return str(value.dtype), bits(value.float().numpy())
    return repr(value)


def named(error):
    """An error of a package that was imported anew is of another class than this module's."""
    return type(error).__name__, str(error)


def reductions(group, rng):
    for dtype in DTYPES:
        ops = ["sum", "prod", "mean"]
        ops += ["min", "max"] * (dtype != "complex64") + ["and", "or", "xor"] * (dtype[0] in "biu")
        for op, length in [*((op, 7) for op in ops), ("sum", 0), ("mean", 150_001)]:
            value = abs(rng.normal(size=(length, 2)) * 9).astype(dtype)
            yield group.allreduce(value, op)
            yield group.reduce(value, op, root=1)
            yield group.reduce_scatter(value, op)
    value = rng.normal(size=70_000)
    yield group.allreduce(value, "mean", weight=group.rank * 1.7)
    yield group.reduce([value[:3], 2], "mean", weight=0.3, root=1)
    yield group.allreduce(value, compress="int8")
    yield group.allreduce(value[::2], out=value[::2])
    yield group.allreduce(str(group.rank), lambda a, b: a + b)
    for op in ("sum", "prod", "mean", "max", "xor"):
        yield group.allreduce([group.rank, True, 2**62], op)
        yield group.allreduce(2**70 * group.rank, op)


def trees(group, rng):
    import torch

    entries = [
        ("weights", [rng.normal(size=20_000), torch.tensor(rng.normal(size=5)).bfloat16()]),
        ("a key of some length", (rng.normal(), 1j * group.rank, np.float32(rng.normal()))),
        ((1, "é"), {index: rng.normal(size=8000) for index in range(80)}),
        (7, OrderedDict(count=group.rank, none=[], swapped=np.arange(3, dtype=">i4"))),
    ]
    tree = dict(entries[group.rank :] + entries[: group.rank])
    yield group.allreduce(tree)
    yield group.allreduce(tree, "mean", weight=group.rank + 1)
    yield group.allgather(tree)
    yield group.allreduce({"a": np.ones(3)}, out={"a": np.empty(3)})


def movements(group, rng):
    size = group.size
    for length in (0, 3, 200_000):
        array = rng.normal(size=length + group.rank)
        for value in (array, {"text": "x" * length, "more": [array[::-1], None, b"", 2**80]}):
            yield group.broadcast(value, root=1)
            yield group.gather(value, root=1)
            yield group.allgather(value)
            yield group.alltoall([(peer, value) for peer in range(size)])
        yield group.scatter(array, root=1)
        yield group.broadcast(array[:length], root=1, out=np.empty(length))
        yield group.allgather(array[:length], out=np.empty((size, length)))
    yield group.scatter(list(range(5)), counts=[5] + [0] * (size - 1))
    yield group.barrier()


def futures(group, rng):
    value = rng.normal(size=100_000)
    started = [group.nonblocking.allreduce(value[: 10**power]) for power in range(6)]
    called = []
    started[-1].add_done_callback(lambda future: called.append(future.result()))
    yield group.allgather(group.rank)
    yield called, [future.result() for future in started], started[0].members


def messages(group, rng):
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    for tag, length in enumerate((0, 3, 400_000)):
        value = {"odd": np.arange(length, dtype="i1"), "array": rng.normal(size=length)}
        group.send(value, after, tag=tag)
    yield [group.recv(before, tag=tag) for tag in (2, 0, 1)]


def everything(group):
    rng = np.random.default_rng(group.rank)
    results = [bits(group.sync({"step": group.rank, "weights": rng.normal(size=50_000)}))]
    for calls in (reductions, trees, movements, futures, messages):
        results += [hash_of(result) for result in calls(group, rng)]
        results.append(group.sync(calls.__name__))
    return results, group.stats().algorithms


def hash_of(result):
    return hashlib.sha256(repr(bits(result)).encode()).hexdigest()


def test_every_call_gives_the_same_bits_as_the_extension(cluster):
    cluster.environment["GROUPCOMM_TRANSPORT"] = "tcp"  # the choice of algorithms depends on it
    expected = run(cluster, NATIVE, everything, "native")
    assert run(cluster, REFERENCE, everything, "reference") == expected
    assert run(cluster, MIXED, everything, "mixed") == expected


@pytest.mark.parametrize("names", list(zip(ALLREDUCES, [*TREES, "flat"], strict=True)))
@pytest.mark.parametrize("hosts", ["aaaaa", "abacb"])
def test_every_algorithm_gives_the_same_bits_in_small_slices(cluster, names, hosts):
    """Between hosts, even a fifth of the value is more than one window of slices."""
    length = 333 if hosts == "aaaaa" else 8333

    def work(group):
        values = np.random.default_rng(0).normal(size=(5, length))
        value = values[group.rank]
        results = group.allreduce(value, "mean"), group.reduce(value), group.broadcast(value)
        assert np.allclose(results[0], values.mean(0)) and (results[2] == values[0]).all()
        return bits([results, group.allgather(value[: length // 4 * group.rank])])

    cluster.environment = {
        "GROUPCOMM_ALGORITHM": ",".join(names),
        "GROUPCOMM_SLICE_BYTES": "192",
        "GROUPCOMM_TRANSPORT": "tcp",
    }
    expected = run(cluster, (True,) * 5, work, "native", hosts)
    assert run(cluster, (False, True, False, True, False), work, "mixed", hosts) == expected


def test_the_others_keep_their_shared_memory(cluster):
    def work(group):
        totals = [set(group.allreduce(np.ones(length)).tolist()) for length in (1, 300_000)]
        group.alltoall([None] * 3)
        return totals, set(group.stats().transports.values())

    transports = {"shm", "tcp"}, {"tcp"}, {"shm", "tcp"}
    assert run(cluster, MIXED, work) == [([{3}, {3}], used) for used in transports]


@pytest.mark.parametrize("compiled", [REFERENCE, MIXED])
def test_mistakes_raise_on_all_and_the_next_call_works(cluster, compiled):
    def work(group):
        odd, value = group.rank == 1, np.ones(4)
        errors = [
            caught(group.allreduce, value[odd:], out=value[odd:]),
            caught(group.allreduce, value, "max" if odd else "sum"),
            caught(group.barrier) if odd else caught(group.allgather, 1),
            caught(group.broadcast, value, out=np.empty(4 + odd)),
            caught(group.allgather, object() if odd else 1),
        ]
        return [named(error)[0] for error in errors], value.tolist(), group.allreduce(1)

    for rank, (errors, value, count) in enumerate(run(cluster, compiled, work)):
        assert errors[:4] == ["CollectiveMismatch"] * 4
        assert errors[4] == ("ArgumentError" if rank == 1 else "CollectiveFailed")
        assert (value, count) == ([1] * 4, 3)


@pytest.mark.parametrize("compiled", [REFERENCE, MIXED])
@pytest.mark.parametrize("length", [1, 400_000])
def test_a_kill_heals_at_the_call_that_the_victim_missed(cluster, compiled, length):
    def work(group):
        history = []
        for step in range(4):
            if step == 2 and group.task == "w2":
                die()
            value = np.full(length, 1 << group.rank)
            group.allreduce(value, out=value)
            history.append((set(value.tolist()), group.size))
        return history

    survivors = start(cluster, compiled, work)[:2]
    assert [worker.result() for worker in survivors] == [[({7}, 3)] * 2 + [({3}, 2)] * 2] * 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_survivors_agree_whenever_tasks_are_killed_or_interrupted(cluster, number):
    def work(group):
        history, own = [], 1 << group.rank
        try:
            while group.size > 2:
                for length in (1, 50_000):
                    total = group.allreduce(np.full(length, own))
                    assert (total == sum(1 << int(name[1]) for name in group.members)).all()
                    history.append(group.members)
                if len(history) == 10:
                    tell()
        except KeyboardInterrupt:
            return None
        return history

    workers = start(cluster, (False, True, False, False, True), work)
    workers[1].event()
    for victim in (0, 3, 4):
        workers[victim].signal(number)
    history = workers[1].result()
    assert history == workers[2].result() and history[-1] == ("w1", "w2")


def test_an_interrupted_call_takes_its_task_out(cluster):
    def work(group):
        if group.rank != 1:
            hear()
            return group.allreduce(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        future = group.nonblocking.barrier()
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        errors = caught(group.allreduce, 1), future.exception(), caught(group.barrier)
        return [named(error)[0] for error in errors]

    workers = start(cluster, REFERENCE, work)
    assert workers[1].result() == ["KeyboardInterrupt", "GroupShutdown", "GroupShutdown"]
    for worker in workers[::2]:
        worker.say()
    assert [worker.result() for worker in workers[::2]] == [2, 2]


def random_value(rng, depth=0):
    def array():
        dtype = np.dtype(rng.choice([*DTYPES, ">i4", "S3", "M8[s]", "i2,f4"]))
        shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
        return np.ndarray(shape, dtype, bytes([rng.randrange(2)]) * 1000).T

    def key():
        return rng.choice([rng.randrange(99), "ké" * rng.randrange(9), (1, None), 0.5])

    def parts():
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]

    leaves = [
        lambda: rng.choice([None, True, False, -(2**63), 2**63, "\ud800", {1}, np.int8(3)]),
        lambda: rng.getrandbits(rng.randrange(80)) * rng.choice([1, -1]),
        lambda: rng.choice([rng.random(), complex(rng.random(), -0.0), rng.randbytes(200), key()]),
        array,
    ]
    containers = [
        parts,
        lambda: tuple(parts()),
        lambda: rng.choice([dict, OrderedDict])((key(), part) for part in parts()),
    ]
    return rng.choice(leaves + containers * (depth < 4))()


def test_both_describe_and_read_values_alike(cluster):
    def outcome(function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            return named(error)

    def read(description):
        return bits(engine().read(description, lambda *form: repr((int(form[0]), *form[1:]))))

    def work(_):
        rng, outcomes = random.Random(0), []
        for _ in range(2000):
            described = outcome(engine().describe, random_value(rng))
            outcomes.append(bits(described))
            if isinstance(description := described[0], bytes):
                at = rng.randrange(len(description))
                damaged = description[:at] + rng.randbytes(1) + description[at + 1 :]
                outcomes += [read(description), outcome(read, damaged), outcome(read, damaged[:at])]
        return outcomes

    (expected,), (found,) = run(cluster, (True,), work, "native"), run(cluster, (False,), work)
    assert len(expected) > 6000 and found == expected
