"""The threads that serve a coordinator's links, and which work each of them does."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from groupcomm.rounds.coordinator.pollers import Poller, PollerPool

BULK_BYTES = 1 << 20
BULK_THREADS, SLOW_THREADS = 4, 2


class LinkThreads:
    """A fixed number of pollers, which close with `resources`.

    - `main` has every link. Small messages are fastest on one thread, because of the GIL.
    - `bulk` moves values of `BULK_BYTES` or more, as copying and encrypting can use several cores.
    - `slow` does whatever may block its thread: temporary files and large descriptions.
    """

    def __init__(self, resources: ExitStack, tidy: Callable[[], float | None]) -> None:
        def start(name: str, tidy: Callable[[], float | None] = lambda: None) -> Poller:
            return resources.enter_context(closing(Poller(f"groupcomm-{name}", tidy)))

        self.main = start("sites", tidy)  # first, so that it closes the sockets after all their use
        self.bulk = PollerPool([start("bulk") for _ in range(BULK_THREADS)])
        self.slow = PollerPool([start("slow") for _ in range(SLOW_THREADS)])
