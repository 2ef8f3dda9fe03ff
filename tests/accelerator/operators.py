"""torch's operators for the device. Each queues its CPU form, on host views of its tensors."""

import functools

import torch
from torch import Tensor

from tests.accelerator import streams
from tests.accelerator.native import library

NAME = "pretend"
aten = torch.ops.aten
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TAKES_HOST_INDICES = "aten::index", "aten::index_put_", "aten::_index_put_impl_"
_libraries = []

generators = [[0, 0] for _ in range(streams.DEVICES)]  # each a seed and an offset, as with Philox


def on_host(tensor):
    """Return a CPU tensor that shares a device tensor's memory, and waits for nothing."""
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if not library().view_on_host(view._cdata, tensor._cdata):
        raise RuntimeError("pretend error: a tensor is used after its memory was freed")
    return view


def _allocate(form, device):
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    library().move_to_device(form._cdata, index)
    return form


def _empty(op, *form, device, pin_memory=None, **options):
    return _allocate(op(*form, device=_CPU, **options), device)


def _map(value, function):
    if isinstance(value, list | tuple):
        return [_map(part, function) for part in value]
    if isinstance(value, dict):
        return {key: _map(part, function) for key, part in value.items()}
    return function(value) if isinstance(value, Tensor | torch.device) else value


def _tensors(value):
    found = []
    _map(value, found.append)
    return [each for each in found if isinstance(each, Tensor)]


def _lower(value):
    """A kernel gets the values that host tensors had at its launch."""
    if isinstance(value, torch.device):
        return _CPU
    return value.detach().clone() if value.is_cpu else on_host(value)


def _only_device(op, tensors):
    may_mix = op._schema.name in _TAKES_HOST_INDICES
    devices = {t.device for t in tensors if not (t.is_cpu and (may_mix or not t.dim()))}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"{op}: expected all tensors to be on the same device, but found {found}"
        )
    return devices.pop()


@functools.cache
def _traits(op):
    returns = op._schema.returns
    return (
        not _NEEDS_VALUES.isdisjoint(op.tags) and op._schema.name != "aten::index",
        all(each.alias_info for each in returns),
        [each.name for each in op._schema.arguments if each.is_out],
        any(each.name == "generator" for each in op._schema.arguments),
    )


def _launch(op, *arguments, **keywords):
    tensors = _tensors((arguments, keywords))
    device = _only_device(op, tensors)
    stream, (needs_values, is_in_place, out_names, draws) = streams.current(device), _traits(op)
    if op._schema.name == "aten::index":
        needs_values = any(index.dtype == torch.bool for index in _tensors(arguments[1]))
    if needs_values:
        streams.wait(stream.record())
    given, named = _map(arguments, _lower), _map(keywords, _lower)
    if draws:
        named["generator"] = _next_generator(device, tensors[0].numel())
    outs = _tensors([keywords[name] for name in out_names])
    if is_in_place and not needs_values and all(out.numel() for out in outs):
        stream.launch(functools.partial(op, *given, **named))
        return _as_result(op, outs or arguments[:1])
    for name in out_names:  # which the operator is to resize
        named[name] = _map(named[name], lambda out: out.new_empty(0))
    if needs_values:
        model = op(*given, **named)
    else:  # only the results' forms count
        blank = _map((given, named), lambda t: torch.zeros_like(t) if isinstance(t, Tensor) else t)
        model = op(*blank[0], **blank[1] | ({"generator": torch.Generator()} if draws else {}))
    if not _tensors(model):
        streams.counts["bytes_to_host"] += tensors[0].element_size()
        return model
    if outs:
        result = [out.resize_(t.shape) for out, t in zip(outs, _tensors(model), strict=True)]
    else:
        result = _map(model, lambda form: _allocate(torch.empty_like(form), device))
    targets = [on_host(each) for each in _tensors(result)]

    def kernel():
        values = model if needs_values else op(*given, **named)
        for target, value in zip(targets, _tensors(values), strict=True):
            target.copy_(value)

    stream.launch(kernel)
    return _as_result(op, result) if outs or isinstance(model, tuple) else result


def _as_result(op, tensors):
    count = len(op._schema.returns)
    return tuple(tensors) if count > 1 else tensors[0] if count else None


def _next_generator(device, count):
    """The first draw after a seeding is the CPU's, so a test can compare the two."""
    state = generators[device.index]
    generator = torch.Generator().manual_seed(sum(state) % 2**64)
    state[1] += 4 * count
    return generator


def _copy(source, target, non_blocking=False):
    device = (target if source.is_cpu else source).device
    to, values = (t.data if t.is_cpu else on_host(t) for t in (target, source))
    if source.is_cpu and not source.is_pinned():  # CUDA stages pageable memory before it returns
        values = values.clone()
    if not (source.is_cpu or target.is_cpu) and source.device != target.device:
        streams.current(device).wait_for(streams.current(target.device).record())
    done = streams.current(device).launch(functools.partial(to.copy_, values))
    if source.is_cpu or target.is_cpu:
        streams.counts["bytes_to_host" if target.is_cpu else "bytes_to_device"] += target.nbytes
        if not non_blocking:
            streams.wait(done)
    elif source.device != target.device:
        streams.current(target.device).wait_for(done)
    return target


def _dropout(tensor, p, train):
    mask = torch.empty_like(tensor).bernoulli_(1 - p)
    return tensor * (mask / (1 - p)), mask.bool()


def _histc(tensor, *arguments, **keywords):
    """A GPU counts integers too."""
    return _launch(aten.histc.default, tensor.float(), *arguments, **keywords).to(tensor.dtype)


def _as_on_cpu(op, tensor, *arguments, **keywords):
    """For operators that touch no values."""
    return op.redispatch(_CPU_KERNEL, tensor, *arguments, **keywords)


def _resize(tensor, size, **options):
    storage, count = tensor.untyped_storage(), tensor.storage_offset() + torch.Size(size).numel()
    if count * tensor.element_size() > storage.nbytes():
        kept = tensor.as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
        values = kept.clone()
        storage.resize_(count * tensor.element_size())
        kept.copy_(values)
    return _as_on_cpu(aten.resize_.default, tensor, size, **options)


def _set_storage(tensor, storage):
    length = storage.nbytes() // tensor.element_size()
    return tensor.set_(storage, 0, [length], [1])


def register():
    kernels = {
        aten._copy_from.default: _copy,
        aten.native_dropout.default: _dropout,
        aten.histc.default: _histc,
        aten.resize_.default: _resize,
        aten.set_.source_Storage: _set_storage,
        aten.record_stream.default: lambda *_: None,  # queued work keeps its memory alive
        aten._has_compatible_shallow_copy_type.default: lambda *_: True,  # for `.data =`
    }
    views = aten.as_strided, aten.view, aten._reshape_alias, aten.unfold
    views += aten.view_as_real, aten.view_as_complex, aten.is_set_to
    setters = aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor
    for function, ops in [
        (_as_on_cpu, [*(view.default for view in views), *setters]),
        (_empty, [aten.empty.memory_format, aten.empty_strided.default]),
        (_launch, [aten.convolution.default, aten.convolution_backward.default]),
        (_launch, [aten.mse_loss.default, aten.smooth_l1_loss.default]),  # which resize an `out`
        (_launch, [aten.silu_backward.default]),  # whose stand-in in torch rounds otherwise
    ]:
        kernels |= {op: functools.partial(function, op) for op in ops}
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _libraries[0].fallback(_launch, "PrivateUse1")
    for op, kernel in kernels.items():
        _libraries[1].impl(op, kernel, "PrivateUse1")
    # torch 2.9 has no autograd fallback for this one.
    shallow_copy = aten._has_compatible_shallow_copy_type.default
    _libraries[1].impl(shallow_copy, kernels[shallow_copy], "AutogradPrivateUse1")
