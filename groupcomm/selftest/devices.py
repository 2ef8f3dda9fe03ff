"""Gives a task its device and backends, and describes them."""

import os
from typing import Any

import torch
import torch.distributed as dist


def take_device() -> torch.device:
    """Return the accelerator of this task's LOCAL_RANK, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not accelerator or accelerator.type == "mps":  # which has no collectives and no float64
        return torch.device("cpu")
    rank, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    if count < int(os.environ["WORLD_SIZE"]):
        # NCCL lets ranks share a GPU only if it takes them for hosts with no NVLink between them.
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    torch.accelerator.set_device_index(rank % count)
    return torch.device(accelerator.type, rank % count)


def stock_backend(device: torch.device) -> str:
    """Return the backend that torch uses for the device."""
    return dist.get_default_backend_for_device(device)


def training_backend(device: torch.device) -> str:
    """Return the backend that `Training` uses for the device."""
    return "groupcomm" if device.type == "cpu" else stock_backend(device)


def describe(device: torch.device) -> dict[str, Any]:
    """Return the versions and names for the table."""
    module: Any = torch.get_device_module(device)
    nccl = module.nccl.version() if stock_backend(device) == "nccl" else ()
    return {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, nccl)),
        "device": str(device),
        "name": module.get_device_name(device) if hasattr(module, "get_device_name") else "",
    }
