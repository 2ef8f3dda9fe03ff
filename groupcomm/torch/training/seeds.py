"""Makes random draws depend on the place in the run, and not on the task that makes them."""

import hashlib
import random

import numpy as np
import torch

from groupcomm.torch import private


def derive_seed(*place: object) -> int:
    """Return a seed for a place in the run, such as a step and a batch, by hashing its parts."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch, its accelerator, NumPy and Python."""
    # `torch.manual_seed` would record a traceback for each kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if accelerator := private.accelerator_in_use():
        accelerator.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
