"""Finds the checkpoint to resume, and keeps the run's record beside the trainer's own files."""

import contextlib
import itertools
import json
import pickletools
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from groupcomm.errors import ConfigError
from groupcomm.log import log
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.frameworks.record import RunRecord, take_ranks

RECORD_FILE, OPTIMIZER_FILE = "groupcomm_run.json", "optimizer.pt"
RANKS_FILE = "groupcomm_ranks_1.pt"  # what a subclass keeps for each rank
STATE_FILE = "trainer_state.json"  # a checkpoint's last
NAME = re.compile(r"^(?:checkpoint|rescue)-(\d+)$")


def find_checkpoint(asked: Any, output_dir: str) -> str | None:
    """Return what to resume from. A host that vanishes as it saves leaves half a checkpoint."""
    job = the_job()
    if not asked or not job.is_caught_up:  # a newcomer gets the state from the members
        return None
    if asked is True or (str(asked).lower() == "true" and not Path(asked).exists()):
        if not (found := _find_newest(Path(output_dir))) and job.is_main:
            log.warning(f"there is no checkpoint in {output_dir} yet, so the run starts afresh")
        return found
    path = Path(asked)
    if NAME.match(path.name) and path.is_dir() and not _is_whole(path):
        if not (found := _find_newest(path.parent)):
            raise ConfigError(f"{path} was never finished, and there is no other checkpoint")
        log.warning(f"{path} was never finished, so the run resumes from {found}")
        return found
    return str(asked)


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / STATE_FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _find_newest(folder: Path) -> str | None:
    steps = {path: int(found[1]) for path in folder.glob("*-*") if (found := NAME.match(path.name))}
    newest_first = sorted(steps, key=lambda path: (-steps[path], path))
    return next((str(path) for path in newest_first if _is_whole(path)), None)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[None]:
    """Surround the writing of a checkpoint. A whole one of that name is a rescue till then."""
    aside = folder.with_name(folder.name.replace("checkpoint", "rescue"))
    if is_whole := _is_whole(folder):
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
    folder.mkdir(parents=True, exist_ok=True)
    yield
    if is_whole:
        shutil.rmtree(aside, ignore_errors=True)


def sizes_of(args: Any) -> tuple[int, int]:
    """Return a rank's batch size, and its batches in a step."""
    is_split = args.accelerator_config.split_batches  # so the size is that of all ranks together
    size = args.train_batch_size // (the_job().ranks if is_split else 1)
    return size, args.gradient_accumulation_steps


def follow_checkpoint(folder: str, args: Any) -> RunRecord | None:
    """Take on the checkpoint's number of virtual ranks, and return its record if it has one."""
    path, record = Path(folder), None
    if (file := path / RECORD_FILE).exists():
        record = RunRecord.read(file.read_bytes(), file)
        record.warn_of_platform(args.device)
    elif (path / STATE_FILE).exists() and (ranks := _count_stock_ranks(path)):
        size = transformers.TrainerState.load_from_json(str(path / STATE_FILE)).train_batch_size
        record = RunRecord(
            virtual_ranks=ranks, batch_size=size or 0, accumulation=_read_accumulation(path)
        )
    if record and args.accelerator_config.split_batches:
        take_ranks(record.virtual_ranks)
    elif record:
        sizes, may_differ = sizes_of(args), args.ignore_data_skip
        take_ranks(record.choose_ranks(sizes, the_job().ranks, may_differ=may_differ))
    elif path.is_dir():
        take_ranks(None)
    return record


def _count_stock_ranks(folder: Path) -> int:
    """Each rank saves its generators. A lone `rng_state_0.pth` is from a main task of many."""
    count = len(list(folder.glob("rng_state_*.pth")))
    return 1 if (folder / "rng_state.pth").exists() else count * (count > 1)


def _read_accumulation(folder: Path) -> int:
    """Find it among the pickled arguments without loading them, or else return 0."""
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        with zipfile.ZipFile(folder / "training_args.bin") as archive:
            data = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
        values = (value for op, value, _ in pickletools.genops(data) if "PUT" not in op.name)
        for name, value in itertools.pairwise(values):
            if name == "gradient_accumulation_steps" and isinstance(value, int):
                return value
    return 0


def map_optimizer(folder: str | None) -> Any:
    """Return a checkpoint's optimizer state, of which only the parts that are used get read."""
    if folder and (file := Path(folder, OPTIMIZER_FILE)).exists():
        return torch.load(file, "cpu", weights_only=True, mmap=True)
    if folder and any(Path(folder).glob("optimizer*")):
        raise ConfigError(
            f"{folder} has its optimizer in the form of Accelerate's FSDP, which groupcomm does "
            "not read: start a new run from its weights"
        )
    return None
