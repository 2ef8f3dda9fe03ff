"""Tells when a program is about to work on certain tensors, even through `.data` or a view."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from groupcomm.torch import private
from groupcomm.torch.state.sharding import local


class BeforeUse(TorchFunctionMode):
    """From its making until `stop`, sees each of this thread's calls of torch.

    The `callback` runs once, before the first call that gets one of the tensors. It is given that
    tensor, if that is known. A call after the first `most_calls` counts as such a one, which spares
    the later ones their inspection.
    """

    def __init__(
        self, tensors: Iterable[Tensor], callback: Callable[[Tensor | None], None], most_calls: int
    ) -> None:
        self._tensors, self._calls_left = list(tensors), most_calls
        self._callback: Callable[[Tensor | None], None] | None = callback
        private.add_function_mode(self)

    def stop(self) -> None:
        """See no more calls, which then run at their usual speed."""
        self._callback = None
        private.remove_function_modes(lambda mode: mode is self)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and self._callback and not _is_harmless(func):
            self._calls_left -= 1
            addresses = _addresses_in([*args, *kwargs.values()])
            used = [self._by_address[each] for each in addresses if each in self._by_address]
            if used or None in addresses or self._calls_left < 0:
                callback, self._callback = self._callback, None
                with private.outside_transforms():
                    callback(used[0] if used else None)
        return func(*args, **kwargs)

    @functools.cached_property
    def _by_address(self) -> dict[int | None, Tensor]:
        return {address: each for each in self._tensors if (address := address_of(each))}


def _stop_all() -> None:
    private.remove_function_modes(lambda mode: isinstance(mode, BeforeUse))


# A loader's worker cannot change the run's tensors, nor read them on a GPU.
os.register_at_fork(after_in_child=_stop_all)


def _is_harmless(function: Any) -> bool:
    """`item()` changes no values, and an attribute does only if it is `data` and is set."""
    name = getattr(function, "__name__", "")
    return name in ("__get__", "__hash__", "item") or (
        name == "__set__" and getattr(function.__self__, "__name__", "data") != "data"
    )


def _addresses_in(value: Any) -> list[int | None]:
    if isinstance(value, list | tuple):
        return [address for part in value for address in _addresses_in(part)]
    return [address_of(value)] if isinstance(value, Tensor) else []


def address_of(tensor: Tensor) -> int | None:
    """Return its storage's address, or None if it may hide any, as a subclass or `vmap` can."""
    if type(tensor := local(tensor)) not in (Tensor, nn.Parameter):
        return None
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return None
