"""Registers the "groupcomm" backend when torch is imported.

Every user of torch pays for this module, so it lies outside the package and imports none of it.
"""

import os
from collections.abc import Iterator
from typing import Any


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or "groupcomm" in dist.Backend.backend_list:
        return
    dist.Backend.register_backend("groupcomm", _create, extended_api=True, devices=["cpu", "cuda"])
    # torch's store waits for the first ranks, or dies with rank 0: neither can serve a newcomer.
    by_hand = os.environ.get("GROUPCOMM_DRIVER") and "MASTER_ADDR" not in os.environ
    if by_hand or os.environ.get("GROUPCOMM_REPLACEMENT"):
        from torch.distributed.rendezvous import _rendezvous_handlers

        _rendezvous_handlers["env"] = _without_a_shared_store(_rendezvous_handlers["env"])


def _create(options: Any, _: object) -> Any:
    from groupcomm.torch.joining import create_process_group

    return create_process_group(options)


def _without_a_shared_store(usual: Any) -> Any:
    def rendezvous(url: str, **options: Any) -> Iterator[Any]:
        from groupcomm.torch.joining import rendezvous_alone

        return rendezvous_alone(url) or usual(url, **options)

    return rendezvous
