"""The engine works on flat arrays in host memory. Other tensors go through copies there."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


def in_host_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu


def has_streams(tensor: Tensor) -> bool:
    """Return whether the tensor's device can copy to and from the host in the background."""
    return not tensor.is_cpu and _can_pin(tensor.device.type)


@functools.cache
def _can_pin(kind: str) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    try:
        is_accelerator = accelerator is not None and accelerator.type == kind
        return is_accelerator and torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:  # torch has no other way to ask
        return False


class HostStaging:
    """Flat host tensors for one call. Like Gloo, a call compares only their types and lengths.

    `before_copy` must wait for any earlier call that still has to write the tensor.
    """

    def __init__(self, before_copy: Callable[[Tensor], None] = lambda _: None) -> None:
        self._before_copy = before_copy
        self._returns: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return the tensor's values on the host, as `dtype` if one is given."""
        return self.copy(tensor, dtype) if dtype or not _usable(tensor) else _flat(tensor.data)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        self._before_copy(tensor)
        # A blocking copy follows whatever the current stream has queued.
        return _flat(host_like(tensor, dtype).copy_(tensor.data))

    def write(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return host memory for a result. As with Gloo, autograd does not see the write."""
        if not dtype and _usable(tensor):
            return _flat(tensor.data)
        return self._returned_to(tensor, _flat(host_like(tensor, dtype)))

    def update(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """As `write`, but the memory starts with the tensor's values."""
        if not dtype and _usable(tensor):
            return _flat(tensor.data)
        return self._returned_to(tensor, self.copy(tensor, dtype))

    @property
    def has_returns(self) -> bool:
        """Whether any result must be copied to its tensor."""
        return bool(self._returns)

    def deliver(self) -> None:
        # torch reuses no pinned block before the copies that read it are done.
        for tensor, host in self._returns:
            tensor.copy_(host.view(tensor.shape), non_blocking=has_streams(tensor))

    def _returned_to(self, tensor: Tensor, host: Tensor) -> Tensor:
        self._returns.append((tensor.data, host))
        return host


class StreamOrder:
    """Lets any thread copy a call's result to the device, and any stream wait for that copy."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        devices = {tensor.device for tensor in tensors if has_streams(tensor)}
        self._streams = {device: torch.accelerator.current_stream(device) for device in devices}
        self._events: dict[torch.device, torch.Event] = {}
        self._caller = threading.get_ident()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Run the block on the streams that were current when the call was made."""
        with contextlib.ExitStack() as stack:
            for device, stream in self._streams.items():
                # A thread starts on device 0, and each return to that would take memory there.
                if threading.get_ident() not in (self._caller, threading.main_thread().ident):
                    torch.accelerator.set_device_index(device)
                stack.enter_context(stream)
            yield
        self.mark()

    def mark(self) -> None:
        """Note that the copy has been queued."""
        self._events = {device: stream.record_event() for device, stream in self._streams.items()}

    def wait(self) -> None:
        """Make the streams that are current now wait for the copy."""
        for device, event in self._events.items():
            torch.accelerator.current_stream(device).wait_event(event)


def host_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=has_streams(tensor))


def _usable(tensor: Tensor) -> bool:
    plain = not (tensor.is_conj() or tensor.is_neg())
    return in_host_memory(tensor) and tensor.is_contiguous() and plain


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.view(-1)
