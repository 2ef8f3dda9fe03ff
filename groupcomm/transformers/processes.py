"""Makes Accelerate join the job, and see its ranks as they are now.

Accelerate stores the rank and the size once, in a dict that all its states share. Properties on
the classes take precedence over that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from groupcomm.torch.devices import choose_device
from groupcomm.torch.frameworks.job import the_job

_sizes: list[int] = []  # that blocks have asked for, the innermost last
_starting: list[None] = []


@contextlib.contextmanager
def believing_in(size: int) -> Iterator[None]:
    """Have Accelerate count this many processes. With 1, it shards, wraps and gathers nothing."""
    _sizes.append(size)
    try:
        yield
    finally:
        _sizes.pop()


def _size() -> int:
    job = the_job()
    return _sizes[-1] if _sizes else job.size if job.runs else job.starting_size


def _kind(stored: DistributedType) -> DistributedType:
    if _size() == 1:
        return DistributedType.NO
    # Without `use_cpu`, Accelerate would let each task on a CPU train by itself.
    return DistributedType.MULTI_CPU if stored == DistributedType.NO else stored


def _live(name: str, now: Callable[[Any], Any]) -> property:
    def get(state: Any) -> Any:
        if name not in vars(state):
            raise AttributeError(name)
        return vars(state)[name] if _starting else now(vars(state)[name])

    return property(get, lambda state, value: vars(state).update({name: value}))


@functools.cache
def _own_device(device: torch.device) -> torch.device:
    return choose_device(None, device)


def _joining_first(usual: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(usual)
    def start(state: Any, *arguments: Any, **keywords: Any) -> None:
        job = the_job()
        _starting.append(None)  # Accelerate picks the device by what the launcher said
        try:
            usual(state, *arguments, **keywords)
        finally:
            _starting.pop()
        # Accelerate reads only LOCAL_RANK, which srun, mpirun and Kubernetes do not set.
        if job.starting_size > 1 and state.device is not None:
            state.device = _own_device(state.device)

    return start


def _should_log(arguments: TrainingArguments) -> bool:
    return (the_job().local_rank if arguments.log_on_each_node else the_job().rank) == 0


@functools.cache
def install() -> None:
    """Patch Accelerate for the rest of the process. The task joins when Accelerate starts."""
    live: dict[str, Callable[[Any], Any]] = {
        "distributed_type": _kind,
        "num_processes": lambda _: _size(),
        "process_index": lambda _: the_job().rank,
        "local_process_index": lambda _: the_job().local_index,
    }
    for state in PartialState, AcceleratorState:
        state.__init__ = _joining_first(state.__init__)
        for name, now in live.items():
            setattr(state, name, _live(name, now))
    # The local index names a GPU and never changes, so the tests for index 0 must not use it.
    PartialState.is_local_main_process = property(lambda _: the_job().local_rank == 0)
    mode = vars(TrainingArguments)["parallel_mode"].fget  # a sharded run may be down to one task
    TrainingArguments.parallel_mode = property(  # type: ignore[assignment,method-assign]
        lambda args: ParallelMode.DISTRIBUTED if args.fsdp else mode(args)
    )
    TrainingArguments.should_log = property(_should_log)  # type: ignore[assignment,method-assign]
    TrainingArguments.world_size = property(lambda _: the_job().ranks)  # type: ignore[assignment,method-assign]
