"""The messages between a coordinator and a site. Each carries the id of its request."""

from enum import IntEnum
from typing import Any, NamedTuple

from groupcomm.protocol.messages import Member, View
from groupcomm.transport.keys import SITE_ID_BYTES, site_id
from groupcomm.transport.links.listener import identity

MAX_MISSED_NAMES = 1024  # how many names of missed pushes are remembered for one site
OTHER_NAMES = "and others"  # stands for any further ones, and cannot be a real name


class Tag(IntEnum):
    """The kinds of message. The comments say what each one's header holds.

    Only VALUE, REPLY and SLICE also carry a value.
    """

    VALUE = 2  # a request: its `RequestHeader`, the seconds left, a push's size, and None
    OVER = 3  # the round has ended, and a reply would be dropped
    ABORT = 4  # with the reason, in either direction
    END = 5  # the coordinator has closed
    REPLY = 6  # nothing; its value is a list of the weight, the site's value and any metrics
    FAIL = 7  # with the reason
    MANIFEST = 8  # a large push: as VALUE, with its `Manifest` in place of the None
    SOURCE = 9  # the reader from which to get the slices, or None for the coordinator
    SLICE = 10  # its index; its value is the bytes
    RELEASE = 11  # nobody needs the push any more, whether or not it is complete
    PROGRESS = 12  # from a site: how many slices it has
    BAD_SOURCE = 13  # from a site: the reader that it could not get them from
    RECEIVED = 14  # from a site, for a push of any size
    # These bound the memory of the pushes that a site's program has yet to take.
    UNREAD = 15  # from a site, first on each link: the sizes of those that it holds, by name
    TAKEN = 16  # from a site: the name of a push that its program has taken
    MISSED = 17  # the name of a push that will not come, and whether the site was out of the group
    TOLD = 18  # from a site: the name in a MISSED that it has read


class RequestHeader(NamedTuple):
    """What a site is told about a request. The kind, op and trim are for hubs to pass down."""

    name: str
    function: Any
    wants_reply: bool
    kind: str
    op: str | None
    trim: float | None
    transformed: bool
    retain: bool = False

    @property
    def queue_key(self) -> str:
        """Requests with the same key replace each other while they wait to be sent or taken.

        All that want a reply share one key. A push is replaced only by a push of the same name,
        because later rounds may rely on what it delivers.
        """
        return "" if self.wants_reply else self.name


class Manifest(NamedTuple):
    """Describes a large push. With no `digests`, it is not forwarded."""

    description_bytes: int
    total_bytes: int
    slice_bytes: int
    digests: bytes  # of each slice, so that no reader can alter what it passes on
    key: bytes  # for the links between its readers


def link_key(view: View, site: Member) -> bytes:
    """Return the identity under which a site connects to the current coordinator.

    It differs for each coordinator, so that a reply to one cannot reach its successor. If the
    site has its own secret, it begins with the id from which the link's key is derived.
    """
    assert view.coordinator
    key = identity(identity(view.group_id, view.coordinator).hex(), site)
    return site_id(site.name, site.serial) + key[SITE_ID_BYTES:] if site.serial else key
