"""Has all tasks of a sharded model make the same passes, though a program may skip some.

FSDP2 communicates in every forward and backward pass, so all tasks must make the same passes, and
each backward pass must give gradients for the same parameters.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from groupcomm.errors import CollectiveFailed, CollectiveMismatch, ConfigError
from groupcomm.torch import private
from groupcomm.torch.training.exact.sums import OrderedSums
from groupcomm.torch.training.generation import Generation
from groupcomm.torch.training.health.finiteness import are_finite
from groupcomm.torch.training.state import RunState
from groupcomm.values.tree import OutMismatch, tree_map

_BACKWARD: tuple[Any, ...] = ("backward",)
_END = ("end",)
OTHER_MODULES = (
    "the tasks' forward passes run different sharded modules, as when each expert is sharded by "
    "itself and only those with tokens run. FSDP2 needs the same ones on all tasks: shard the "
    "block that holds the experts as a whole, or run every expert"
)


class Passes:
    """Before each pass the tasks compare what they are about to do.

    A task that would skip a pass makes it all the same, muted: it adds to no gradient or buffer.
    """

    def __init__(
        self, state: RunState, generation: Generation, on_reduce: Callable[[], None]
    ) -> None:
        self._state, self._generation, self._on_reduce = state, generation, on_reduce
        self._sharded = [each for each in state.submodules() if isinstance(each, FSDPModule)]
        self._reshard = private.fsdp_resharder(self._sharded)
        self._is_watching = self.is_muted = self._compares_modules = self._looks_closely = False
        self._steps, self._counts = 0, True
        self._plain_parameters: list[nn.Parameter] = []
        self._outputs: list[Tensor] = []  # of forward passes that have had no backward pass
        self.used: set[int] = set()  # the ids of the sharded parameters that got a real gradient
        self.imitations = 0  # of backward passes, so far
        self._backward_passes = 0  # in this batch, with the imitations
        self._sums: OrderedSums | None = None
        self.is_in_fsdp = False
        self.route = 0  # a hash of the sharded modules that have run, in order
        self.types: set[torch.dtype] = set()  # that the passes have computed in
        for number, module in enumerate(self._sharded):
            private.before_fsdp_reduces(module, self._even_out)
            assert isinstance(module, nn.Module)
            note = functools.partial(self._note_route, number)
            module.register_forward_pre_hook(note, prepend=True)  # before FSDP gathers the weights
        for name, entry in state.modules.items():
            if any(isinstance(each, FSDPModule) for each in entry.modules()):
                before = functools.partial(self._before_forward, name)
                entry.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                entry.register_forward_hook(self._after_forward)

    def begin(
        self, plain_parameters: list[nn.Parameter], looks_closely: bool, sums: OrderedSums | None
    ) -> None:
        """Start a step, given the parameters that are not sharded, and an exact run's `sums`."""
        if sums and not self._sums:
            self.track_fsdp_calls()
        self._sums = sums
        self._steps, self._looks_closely = self._steps + 1, looks_closely
        self.are_gradients_finite = True  # as far as it has looked
        self.used, self.route, self._plain_parameters = set(), 0, plain_parameters

    def track_fsdp_calls(self) -> None:
        """Keep `is_in_fsdp` up to date from now on."""
        for module in self._sharded:
            private.around_fsdp_calls(module, self._in_fsdp)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Surround one batch, and compare each of its passes with those of the other tasks."""
        self._is_watching, self._backward_passes = self._generation.size > 1, 0
        # That costs a call for each module. A later step that fails over it comes again as a first.
        self._compares_modules = self._is_watching and self._steps <= 1
        try:
            yield
            if self._is_watching:
                self._agree(_END)
        except (CollectiveMismatch, CollectiveFailed, OutMismatch) as error:
            raise ConfigError(f"most likely {OTHER_MODULES}") from error
        finally:
            self._is_watching, self._compares_modules, self._outputs = False, False, []

    def backward(
        self, run: Callable[[], object], *, muted: bool, keeps_graph: bool, counts: bool
    ) -> None:
        """Make a backward pass, with all the other tasks. An audit's is real, but not counted."""
        self._counts = counts
        if self._is_watching:
            self._agree(_BACKWARD)
        with self._muted() if muted else contextlib.nullcontext():
            run()
        self._backward_passes += 1
        self._outputs = self._outputs if keeps_graph else []

    def _in_fsdp(self, usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        was, self.is_in_fsdp = self.is_in_fsdp, True
        try:
            return usual(*arguments, **keywords)
        finally:
            self.is_in_fsdp = was

    def reshard(self) -> None:
        """Free the whole weights that FSDP keeps after a forward pass, which an update outdates."""
        self._reshard()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, name: str, _: nn.Module, *inputs: Any) -> None:
        if self._is_watching and not private.in_backward():
            self._agree(("forward", name, torch.is_grad_enabled()), inputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._is_watching and not private.in_backward():
            self._outputs += _differentiable(output)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_route(self, number: int, *_: Any) -> None:
        if not private.in_backward():
            self.route = zlib.crc32(number.to_bytes(4), self.route)
            if self._compares_modules:
                self._agree(("module", number))
            if torch.is_autocast_enabled(kind := self._generation.device.type):
                self.types.add(torch.get_autocast_dtype(kind))

    def _agree(self, own: tuple[Any, ...], inputs: Any = None) -> None:
        group = self._generation.world.group
        while len(set(wishes := group.allgather(own))) > 1:
            if any(wish[0] == "module" for wish in wishes):
                raise ConfigError(OTHER_MODULES)
            chosen = _BACKWARD if _BACKWARD in wishes else next(w for w in wishes if w != _END)
            if chosen != _BACKWARD:
                root = wishes.index(chosen)
                sent = _moved(inputs, "cpu") if root == group.rank else None
                borrowed = group.broadcast(sent, root=root)
            if own == chosen:
                return
            if chosen == _BACKWARD:
                self._imitate_backward()
            else:
                _, name, grad_enabled = chosen
                self._imitate_forward(name, grad_enabled, _moved(borrowed, self._generation.device))

    def _imitate_forward(self, name: str, grad_enabled: bool, inputs: Any) -> None:
        buffers = {path: buffer.clone() for path, buffer in self._state.buffers().items()}
        device, self._is_watching = self._generation.device, False
        keeping_draws = torch.random.fork_rng(
            [device] * (device.type != "cpu"), device_type=device.type
        )
        with keeping_draws, torch.set_grad_enabled(grad_enabled):
            self._outputs += _differentiable(self._state.modules[name](*inputs[0], **inputs[1]))
        self._is_watching = True
        self._state.set_buffers(buffers)

    def _imitate_backward(self) -> None:
        if not self._outputs:
            raise ConfigError(
                "another task makes a backward pass that this one has no forward pass for: call a "
                "sharded model as step.model(...), or make the same passes on every task"
            )
        self.imitations += 1
        with self._muted():
            zeros = [torch.zeros_like(output) for output in self._outputs]
            # The program may yet want the graph itself.
            torch.autograd.backward(self._outputs, zeros, retain_graph=True)
        self._outputs, self._backward_passes = [], self._backward_passes + 1

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        plain = [p for p in self._plain_parameters if p.requires_grad]
        gradients, self.is_muted = [parameter.grad for parameter in plain], True
        for parameter in plain:
            parameter.grad = None
        try:
            yield
        finally:
            self.is_muted = False
            for parameter, gradient in zip(plain, gradients, strict=True):
                parameter.grad = gradient

    def _even_out(self, parameters: list[tuple[Tensor, Tensor]]) -> None:
        if not self.is_muted:
            self._on_reduce()
        for sharded, whole in parameters:
            self.types.add(whole.dtype)
            if whole.grad is not None and not self.is_muted:
                if self._counts:
                    self.used.add(id(sharded))
                if self._looks_closely:
                    self.are_gradients_finite &= are_finite([whole.grad])
            elif whole.requires_grad and not self._sums:
                whole.grad = torch.zeros_like(whole)
        if self._sums:
            self._sums.add_sharded(parameters, self._backward_passes, is_muted=self.is_muted)


def _moved(inputs: Any, device: Any) -> Any:
    return tree_map(inputs, lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)


def _differentiable(output: Any) -> list[Tensor]:
    leaves: list[Any] = []
    tree_map(output, leaves.append, lambda _: None)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
