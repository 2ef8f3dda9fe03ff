"""Each takes any bytes, and must end with nothing worse than the decoder's own refusal."""

import contextlib
import io
import itertools
import socket
from collections import OrderedDict
from dataclasses import replace

import numpy as np

from groupcomm import GroupSpec, Job, OperatorSpec
from groupcomm.algorithms import moves
from groupcomm.collectives.engine import Kind, Status
from groupcomm.collectives.program import compile_schedule
from groupcomm.native import native
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.actions import SendMessage, Store
from groupcomm.protocol.driver.registry import Registry
from groupcomm.rounds.aggregation import Aggregation, Reply
from groupcomm.rounds.plan import RoundPlan
from groupcomm.transport.links.handshake import Connection, Credentials, hear
from groupcomm.transport.messages import framing
from groupcomm.values.serialization import SerializedValue, build, segments_of
from groupcomm.values.tree import BadValue
from tests.engines import begin, lone_engine

JOB = Job({"g": GroupSpec(1, {"t": OperatorSpec("reduce", "a", "tree")}, idle_timeout=1)})
_SMALL, _EAGER = 1 << 16, 64
_HOP = compile_schedule("hop", moves.hop(0, 1, 0), 128)


def drive(events):
    """Events are a session's number and its message, or None where its connection ends."""
    registry = Registry(JOB, 2.0, map(str, itertools.count()).__next__)
    for now, (number, message) in enumerate(events):
        if message is None:
            registry.disconnected(str(number % 4), now, closed=number < 128)
        else:
            registry.received(str(number % 4), message, now)
        for action in registry.drain(now):
            if isinstance(action, SendMessage):
                codec.encode(action.message)
            elif isinstance(action, Store):
                assert codec.decode_record(codec.encode_record(action.record)) == action.record
    assert "groups" in codec.unpack(registry.run_command(m.Command("status"), 0.0).result)


def control(data):
    """Records of a session, a length and a message go through the codec and into the driver."""

    def events(stream):
        while len(head := stream.read(2)) == 2:
            with contextlib.suppress(codec.Garbled):
                message = codec.decode(stream.read(head[1])) if head[1] else None
                if isinstance(message, m.ToDriver | None):
                    yield head[0], message

    drive(events(io.BytesIO(data)))


class _Link:
    family = socket.AF_INET

    def __init__(self, data):
        self.recv_into, self.send = io.BytesIO(data).readinto, len

    def parts(self):
        return self, -1, True, None, None, False, 0


def frame(data):
    """As a command's result, as a link's handshake, and as the messages of rounds."""
    with contextlib.suppress(codec.Garbled):
        codec.unpack(data)
    with contextlib.suppress(OSError):
        list(hear(Connection(_Link(data)), "", Credentials(b"key"), None))
        raise AssertionError("it got in without the key")
    link = _Link(data)
    # The body is only reserved until its bytes come, and a reservation may be refused.
    with contextlib.suppress(
        ConnectionResetError, codec.Garbled, BadValue, MemoryError, ImportError
    ):
        while (head := framing.read_head(link)).body_bytes < _SMALL:
            if head.description:
                framing.read_body(link, head)()


def link(data):
    """As the frames of a collective, and as those of `send`."""
    with contextlib.suppress(BadValue, MemoryError, ImportError):
        engine = lone_engine(2, _EAGER)
        engine.attach(1, _Link(data))
        operation = begin(engine, Kind.BROADCAST, _HOP, root=1)
        while (status := operation.advance(False)) == Status.BLOCKED:
            continue
        if status == Status.DONE:
            operation.finish()
    inbox = native.Inbox(native.Event())
    inbox.attach(_Link(data))
    while inbox.drain(1 << 30, False) == Status.MOVED:
        continue
    for tag in list(inbox.queues):
        with contextlib.suppress(BadValue, ImportError):
            inbox.take(tag, None, False)


def value(data):
    """A description is built, and then folded as a site's reply."""
    try:
        segments = segments_of(data)
        if sum(segment.nbytes for segment in segments) > _SMALL:
            return
        built = build(data, segments, [np.zeros(s.shape, s.dtype) for s in segments])
    except (BadValue, ImportError):
        return
    for op in ("mean", "sum", "median"):
        aggregation = Aggregation(RoundPlan(op=op), None)
        aggregation.take(Reply("site", _Body(built)))
        result = aggregation.result()
        assert len(result.contributors) + len(result.missing) == 1


class _Body:
    def __init__(self, value):
        self.open, self.discard = lambda: (1, value), tuple


def _records(*pairs):
    encoded = ((number, codec.encode(message) if message else b"") for number, message in pairs)
    return b"".join(bytes([number, len(data)]) + data for number, data in encoded)


def _round_message(serialized):
    recorder = _Recorder()
    framing.write(recorder, 0, 2, [["train", None, True], 1.5, 2**70, {"a": b"b"}], serialized)
    return recorder.data


class _Recorder(_Link):
    def __init__(self):
        self.data = b""

    def send(self, data):
        return self.sendmsg([data])

    def sendmsg(self, buffers):
        self.data += (added := b"".join(buffers))
        return len(added)


def _sent_frames(one):
    outbox, recorder = native.Outbox(), _Recorder()
    outbox.attach(recorder, None)
    outbox.post(one, 0)
    outbox.flush()
    return recorder.data


def _broadcast_frames(one):
    engine, recorder = lone_engine(2, _EAGER), _Recorder()
    engine.attach(1, recorder)
    begin(
        engine, Kind.BROADCAST, compile_schedule("hop", moves.hop(0, 0, 1), 128), one, root=0
    ).advance(True)
    return recorder.data


def _joins(*roles):
    names = zip("abc", roles, strict=True)
    return [(i, m.Hello("g", n, m.Contact(), 3, role=role)) for i, (n, role) in enumerate(names)]


def _listed(pairs, **facts):
    presence = m.Presence(is_chosen=True, may_found=True, **facts)
    return [(number, replace(hello, presence=presence)) for number, hello in pairs]


_TERM = m.Term(1, "0")
_VIEW = m.View("v", 1, 1, (m.Member("a", 1, m.Contact()),))
_MEMBER = replace(_joins("", "", "")[0][1], group_id="v", epoch=1)
_VALUES = [
    np.ones((2, 30), np.float32),
    {"a": (1, 2.0, 3j, 2**70), "b": [np.int8(1), np.zeros(2, "f2"), np.zeros(0, bool)]},
    OrderedDict(a=np.zeros(2, [("x", "f4", (2,)), ("y", "U2")]), b=[None, "s", b"b"]),
]
_SERIALIZED = [SerializedValue(one) for one in _VALUES]
_TIMEOUT = m.Failure("timeout", ("b",), ("1",))
SEEDS = {
    control: [
        _records(*_joins("", "", ""), (2, None), (0, m.Report(1, 4)), (1, m.Report(1, 5, b"r"))),
        _records(
            *_joins("", "", ""),
            (0, m.Waiting(1, 1, "s", True)),
            (0, m.Report(1, 0, b"", 1, "s", _TIMEOUT, True, broken=("b",))),
            (1, m.Report(1, 0, b"", 1, "s", admission=m.Admission(count=2), retiring=True)),
            (2, m.Vitals(idle_seconds=2.0, waiting_share=0.5)),
            (3, m.Command("topology", "g", version=1)),
        ),
        _records(
            *_joins(m.COORDINATOR, m.SITE, m.SITE),
            (3, m.Command("evict", "g", "b")),
            (2, m.Retire()),
            (0, m.Leave(error="e")),
            (3, m.Command("excuse", task="a")),
        ),
        _records(
            *_joins(m.COORDINATOR, m.SITE, m.SITE),
            (0, m.RoundReport("r", 1, 0.5, "done", 1, 0, (m.Attendance("b", 0.5),), 0.0)),
            (3, m.Command("revoke", "g", "b", serial=7)),
            (3, m.Command("launch", launcher=m.LauncherReport("l", "p", ("a",), 1, has_list=True))),
        ),
        _records(
            *_listed(_joins("", "", "")),
            (3, m.Command("store", "g", store=m.StoreRequest("set", "k", b"v"))),
            (2, None),
            (0, m.Accept(_TERM, 1)),
            (3, m.Command("evict", "g", "b c")),
        ),
        _records(
            *_listed([(0, _MEMBER)], term=_TERM, incarnation=1, seeks=True),
            (0, m.Memory(_VIEW, m.History(m.Verdict(1, 1, 0)))),
            (0, m.StoreEntry("k", 1)),
            (3, m.Command("locate")),
        ),
    ],
    frame: [b"groupcm3" + bytes(73 + 32), *map(_round_message, _SERIALIZED)],
    link: [frames(one) for frames in (_sent_frames, _broadcast_frames) for one in _VALUES],
    value: [serialized.description for serialized in _SERIALIZED],
}
