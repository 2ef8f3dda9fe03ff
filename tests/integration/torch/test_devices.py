"""Tensors on an accelerator. Without a GPU, stand-ins for torch's streams record the order."""

import contextlib
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from groupcomm.torch.backend.work import Work
from groupcomm.torch.state.entries import TrainingState
from tests.torch_tasks import world


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_wait_on_any_stream_sees_the_result(cluster):
    def task(_):
        tensor, seen = torch.ones(1 << 24, device="cuda"), []
        work = dist.all_reduce(tensor, async_op=True)
        torch.cuda._sleep(1 << 28)  # holds the copy back
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                work.wait()
                seen.append(tensor.min().item())
        return seen

    assert cluster.run(2, task, join=world) == [[2, 2]] * 2


def test_the_copy_runs_on_the_calls_stream_and_every_wait_follows_it(monkeypatch):
    steps, local = [], threading.local()

    class Stream(str):
        def record_event(self):
            steps.append(f"record on {self}")
            return f"{self}'s event"

        def wait_event(self, event):
            steps.append(f"{self} waits for {event}")

    @contextlib.contextmanager
    def on(stream):
        before, local.stream = getattr(local, "stream", None), stream
        yield
        local.stream = before

    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: local.stream)
    call, tensor = Future(), SimpleNamespace(is_cuda=True, device="cuda:0")
    with on(Stream("A")):
        work = Work([tensor], call, lambda: steps.append(f"copy on {local.stream}"))
    threading.Thread(target=call.set_result, args=[None]).start()
    for name in "BC":
        with on(Stream(name)):
            work.wait()
    assert steps == ["copy on A", "record on A", "B waits for A's event", "C waits for A's event"]


def test_restored_tensors_return_to_this_tasks_device(monkeypatch):
    """The sender's tensor is labelled as on meta:3, and the receiver's model is on meta."""
    away, usual = torch.ones(2), torch.serialization.location_tag

    def label(storage):
        return "meta:3" if storage.data_ptr() == away.data_ptr() else usual(storage)

    monkeypatch.setattr(torch.serialization, "location_tag", label)
    extra = {"average": [away], "seed": torch.ones(3)}
    data = TrainingState({"model": torch.nn.Linear(1, 1), "extra": extra}).state_dict()
    restored = {}
    receiver = TrainingState({"model": torch.nn.Linear(1, 1, device="meta"), "extra": restored})
    with pytest.warns(UserWarning, match="meta"):
        receiver.load_state_dict(data)
    assert (restored["average"][0].device.type, restored["seed"].device.type) == ("meta", "cpu")
