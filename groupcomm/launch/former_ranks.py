"""Remembers which ranks this host had in a job, so that it can ask for them in the next run."""

import contextlib
import hashlib
import json

import platformdirs

RANKS_FORMAT = 1


class FormerRanks:
    """One file in the user's state folder. `facts` tell the job and the host from others."""

    def __init__(self, *facts: object) -> None:
        name = hashlib.blake2b(ascii(facts).encode(), digest_size=16).hexdigest()
        self._file = platformdirs.user_state_path("groupcomm") / "ranks" / name

    def read(self) -> tuple[int, ...]:
        """Return the ranks, or none if the job is new to this host."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if (stored := json.loads(self._file.read_bytes()))["format"] == RANKS_FORMAT:
                return tuple(int(rank) % 2**32 for rank in stored["ranks"])
        return ()

    def write(self, ranks: tuple[int, ...]) -> None:
        """Keep the ranks if possible. Without them, the order of the hosts' names still applies."""
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps({"format": RANKS_FORMAT, "ranks": ranks}))
