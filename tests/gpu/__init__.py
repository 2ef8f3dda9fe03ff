"""Tests on real GPUs with NCCL, which are skipped where there is none. One GPU is enough."""

import os

import pytest
import torch

# Asking CUDA itself would make it unusable in the tasks, which are forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
GPUS = torch.cuda.device_count()
DEVICE = "cuda" if GPUS else "cpu"
needs_gpu = pytest.mark.skipif(not GPUS, reason="there is no GPU")


def as_host(number):
    """NCCL lets tasks share a GPU only if it takes each for a host of its own."""
    return {
        "LOCAL_RANK": str(number % max(1, GPUS)),
        "NCCL_HOSTID": f"host{number}",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
    }
