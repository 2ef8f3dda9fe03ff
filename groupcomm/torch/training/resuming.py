"""What a checkpoint records of its run, and what follows if the script that resumes it differs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from groupcomm.torch.state.entries import state_of
from groupcomm.torch.state.snapshot import Snapshot
from groupcomm.torch.training.settings import TrainingSettings
from groupcomm.torch.training.standing import RunProgress

_LONGEST = 32  # a longer container holds data, and not settings
_MOST_NAMED = 5
_BATCH_SIZES = "global_batch", "micro_batch"


def stamp(snapshot: Snapshot, settings: TrainingSettings, progress: RunProgress) -> Snapshot:
    """Return the snapshot with its place in the run, as a checkpoint holds it."""
    examples = progress.data_offset + progress.step * settings.global_batch
    notes = settings.order, progress.weight_unit
    paths = [spec.path for spec in snapshot.specs if spec.is_on_accelerator]
    return snapshot.with_entries(
        step=progress.step, training=notes, examples=examples, on_device=paths
    )


def mark_device_tensors(loaded: Snapshot) -> Snapshot:
    """Return a checkpoint's snapshot, which may be of a copy on the host, with its true places."""
    paths = set(loaded.skeleton.get("on_device", ()))
    specs = [s._replace(is_on_accelerator=True) if s.path in paths else s for s in loaded.specs]
    return replace(loaded, specs=specs)


def follow_stamp(
    snapshot: Snapshot, settings: TrainingSettings, progress: RunProgress
) -> tuple[RunProgress, str]:
    """Return the progress that goes on where a checkpoint has got to, and any warning.

    A task's live state has no stamp, and neither have `Elastic`'s checkpoints.
    """
    if not (notes := snapshot.skeleton.get("training")):
        return progress, ""
    order, unit = notes
    then, now = (dict(each.split("=") for each in o.split(", ")) for o in (order, settings.order))
    examples = snapshot.skeleton.get("examples", progress.step * int(then["global_batch"]))
    offset = examples - progress.step * settings.global_batch
    # A function as the dataset gets the step's number, which no offset can shift.
    changed = [
        n for n in now if then[n] != now[n] and not (n in _BATCH_SIZES and settings.examples)
    ]
    warning = (
        f"the checkpoint was written with {order}, and this run has {settings.order}, so its "
        "steps get other examples than they would have"
    )
    return progress._replace(weight_unit=unit, data_offset=offset), warning if changed else ""


def list_settings(parts: Mapping[str, Any]) -> str:
    """Return, as JSON, the plain values in newly built entries, such as a learning rate."""
    plain = (item for item in parts.items() if not isinstance(item[1], nn.Module))
    return json.dumps(dict(pair for n, part in plain for pair in _values(state_of(part), n)))


def name_overrides(first: str, own: str) -> str:
    """Return a warning if `build` gives other settings now than when the state was first made."""
    then, now = json.loads(first), json.loads(own)
    changed = [path for path in now if then.get(path, now[path]) != now[path]]
    named = ", ".join(f"{p} from {then[p]} to {now[p]}" for p in changed[:_MOST_NAMED])
    more = f" and {len(changed) - _MOST_NAMED} more" * (len(changed) > _MOST_NAMED)
    return bool(changed) * (
        f"build has changed {named}{more}, but the checkpoint overrides that. To change a value "
        "in a resumed run, set it inside the step"
    )


def _values(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Tensor) and type(value) is Tensor and not (value.dim() or value.is_meta):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        yield path, repr(value)
    elif isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, int | str) and key not in ("params", "param_names", "state"):
                yield from _values(part, f"{path}[{key!r}]")
