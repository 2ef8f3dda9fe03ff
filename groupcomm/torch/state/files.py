"""The file of a whole snapshot, which is what `torch.save` writes and `weights_only` reads."""

from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from groupcomm.errors import ConfigError
from groupcomm.torch.state.portable import Encoder, Relocation, decode
from groupcomm.torch.state.snapshot import CPU
from groupcomm.torch.state.tensors import map_tensors

# Format 2 has tags in its state. A checkpoint that needs none is written in format 1.
PLAIN_FORMAT, TAGGED_FORMAT = 1, 2
Collected = dict[str, Any]  # a run's nested state: its entries under "state", and a header


def write_state(collected: Collected, file: IO[bytes]) -> None:
    """Write nested state, or raise `ArgumentError` if it could not be loaded again."""
    encoder = Encoder()
    parts = {name: encoder.encode(part, name) for name, part in collected["state"].items()}
    if attributes := collected.get("attributes"):
        collected = collected | {"attributes": encoder.encode(attributes, "a module's attribute")}
    version = TAGGED_FORMAT if encoder.tagged else PLAIN_FORMAT
    save_with_torch({**collected, "format": version, "state": parts}, file)


def save_with_torch(value: Any, file: IO[bytes]) -> None:
    """As `torch.save`, but raise the file's own error."""
    try:
        torch.save(value, file)
    except RuntimeError as error:  # torch fails to close the archive, which hides a full disk
        if error.__context__ and not isinstance(error.__context__, RuntimeError):
            raise error.__context__ from None
        raise


def read_state(source: Path | IO[bytes], device: torch.device, on_host: set[str]) -> Collected:
    """Undo `write_state`. Tensors that were on an accelerator go to `device`.

    Those of the entries `on_host` stay there, as a module copies what it loads.
    """

    def load(relocation: Relocation, **options: Any) -> Collected:
        if not isinstance(source, Path):
            source.seek(0)
        loaded: Collected = torch.load(source, relocation, weights_only=True, **options)
        return loaded

    saved = load(relocation := Relocation(CPU))
    if (version := saved.pop("format", None)) not in (PLAIN_FORMAT, TAGGED_FORMAT):
        raise ConfigError(
            f"the checkpoint has format {version!r}, "
            f"and this release reads formats {PLAIN_FORMAT} and {TAGGED_FORMAT}"
        )
    entries = saved["state"]
    if relocation.has_moved_any and device.type != "cpu":
        # torch does not say where a tensor has been, so a second reading turns those into meta.
        marked = load(Relocation(torch.device("meta")), mmap=isinstance(source, Path))["state"]
        for name in entries.keys() - on_host:
            entries[name] = _move_marked(entries[name], marked[name], device)
    if version == TAGGED_FORMAT:
        saved["state"] = {name: decode(part) for name, part in entries.items()}
        saved |= {key: decode(saved[key]) for key in saved.keys() & {"attributes"}}
    return saved


def _move_marked(value: Any, marked: Any, device: torch.device) -> Any:
    marks: list[bool] = []
    map_tensors(marked, lambda tensor, _: marks.append(tensor.is_meta))
    is_marked = iter(marks)

    def move(tensor: Tensor, _: str) -> Tensor:
        if not next(is_marked):
            return tensor
        moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(moved, moved.requires_grad) if is_parameter else moved

    return map_tensors(value, move)
