"""Signs the state that tasks carry from one driver to another, so that sites cannot forge it.

A *seal* is such a signature. All of a job's drivers share the key, which comes from the job's
secret.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from hmac import compare_digest

from groupcomm.protocol import codec
from groupcomm.protocol import messages as m

_PART = 16  # a verdict's seal is a digest of its view, and signatures of itself and of its epoch


class Seals:
    """Makes and checks the seals of one group."""

    def __init__(self, group: str, sign: Callable[[bytes], bytes] = lambda _: b"") -> None:
        self._group, self._sign = group, sign

    def revocation(self, site: str, serial: int) -> m.Revocation:
        """Return a sealed revocation."""
        return m.Revocation(site, serial, self._seal("revocation", site, serial))

    def is_genuine(self, revocation: m.Revocation) -> bool:
        """Whether the revocation's seal is valid."""
        genuine = self.revocation(revocation.site, revocation.serial)
        return compare_digest(revocation.seal, genuine.seal)

    def term(self, number: int, driver: str) -> m.Term:
        """Return a term whose `driver` field holds the driver's id and then the seal."""
        return m.Term(number, f"{driver} {self._seal('term', number, driver).hex()}")

    def sealed(self, verdict: m.Verdict, before: m.View) -> m.Verdict:
        """Return the verdict with its seal."""
        digest = _digest(before.after(verdict))
        return replace(verdict, seal=self._verdict_seal(verdict, before.group_id, digest))

    def vouches_for(self, hello: m.Hello, presence: m.Presence) -> bool:
        """Whether the term, the epoch and the offer in a task's hello all have valid seals."""
        epoch = self._seal("epoch", hello.group_id, hello.epoch)
        has_epoch = not hello.group_id or compare_digest(presence.seal[2 * _PART :], epoch)
        offer, term = presence.offer, presence.term
        genuine = self.term(term.number, driver_of(term)).driver
        has_term = term == m.Term() or compare_digest(term.driver.encode(), genuine.encode())
        has_offer = not offer or self._has_seal(offer.verdict, hello.group_id)
        return has_epoch and has_term and has_offer

    def vouches_for_memory(self, memory: m.Memory) -> bool:
        """Whether the view in a member's `Memory` has a valid seal."""
        view, verdict = memory.view, memory.history.verdict
        return verdict.seal.startswith(_digest(view)) and self._has_seal(verdict, view.group_id)

    def _has_seal(self, verdict: m.Verdict, group_id: str) -> bool:
        genuine = self._verdict_seal(verdict, group_id, verdict.seal[:_PART])
        return compare_digest(verdict.seal, genuine)

    def _verdict_seal(self, verdict: m.Verdict, group_id: str, digest: bytes) -> bytes:
        whole = self._seal("verdict", group_id, codec.encode(replace(verdict, seal=digest)))
        return digest + whole + self._seal("epoch", group_id, verdict.epoch)

    def _seal(self, *facts: object) -> bytes:
        return self._sign(ascii((self._group, *facts)).encode())[:_PART]


def driver_of(term: m.Term) -> str:
    """Return the id of the driver that made the term."""
    return term.driver.partition(" ")[0]


def _digest(view: m.View) -> bytes:
    encoded = codec.encode(m.Memory(view, m.History(m.Verdict(0, 0, 0))))
    return hashlib.blake2b(encoded, digest_size=_PART).digest()
