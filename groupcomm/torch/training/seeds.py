"""Makes random draws depend on the place in the run, and not on the task that makes them."""

import contextlib
import hashlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from groupcomm.torch import private

GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
Draws = tuple[torch.Tensor, Any, Any]  # the states of the global generators


def derive_seed(*place: object) -> int:
    """Return a seed for a place in the run, such as a step and a batch, by hashing its parts."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


def seed_generators(seed: int, own: Mapping[str, Any] | None = None) -> None:
    """Seed the global generators of torch, its accelerator, NumPy and Python, and any `own`."""
    # `torch.manual_seed` would record a traceback for each kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if accelerator := private.accelerator_in_use():
        accelerator.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    for name, generator in (own or {}).items():
        number = derive_seed(seed, name)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(number)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        else:
            generator.seed(number % 2**32)


def get_draws() -> Draws:
    """Return the states of torch's, NumPy's and Python's global generators."""
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def set_draws(draws: Draws) -> None:
    """Undo the draws since `get_draws`."""
    torch.set_rng_state(draws[0])
    np.random.set_state(draws[1])
    random.setstate(draws[2])


@contextlib.contextmanager
def drawing_from(draws: Draws) -> Iterator[None]:
    """Let the block draw from these states, and leave the global generators as they were."""
    outer = get_draws()
    set_draws(draws)
    try:
        yield
    finally:
        set_draws(outer)
