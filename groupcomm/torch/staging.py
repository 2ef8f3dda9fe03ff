"""The engine works in host memory. Other tensors go through copies there, pinned for CUDA."""

import torch
from torch import Tensor


def in_host_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu


class Staging:
    """Host tensors for one call. Copies run on the stream that is current when they are made."""

    def __init__(self) -> None:
        self._returns: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        if in_host_memory(tensor):
            return tensor.data
        # A blocking copy follows whatever the current stream has queued.
        return host_like(tensor).copy_(tensor.data)

    def write(self, tensor: Tensor) -> Tensor:
        """Contiguous, and with a version counter of its own, as other backends leave it alone."""
        if in_host_memory(tensor) and tensor.is_contiguous():
            return tensor.data
        self._returns.append((tensor.data, host_like(tensor)))
        return self._returns[-1][1]

    def update(self, tensor: Tensor) -> Tensor:
        staged = len(self._returns)
        host = self.write(tensor)
        return host.copy_(tensor.data) if len(self._returns) > staged else host

    def deliver(self) -> None:
        # torch reuses no pinned block before the copies that read it are done.
        for tensor, host in self._returns:
            tensor.copy_(host, non_blocking=tensor.is_cuda)


def host_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
