"""Decides who may join a group or give a command.

ZeroMQ's CURVE handshake has already kept out those who have no secret at all. What is checked here
is which secret a message comes with: the job's, a group's, a site's, or the admin's.
"""

from collections.abc import Container
from hmac import compare_digest

from groupcomm.errors import ConfigError
from groupcomm.protocol import messages as m
from groupcomm.transport.keys import ADMIN_SECRET, Keys, admin_credential

READ_ONLY = ("status", "topology", "locate")
_OPEN_TO_SITES = ("launch", "locate")
_OPEN_TO_TASKS = ("launch", "store")  # what anyone may do who may join the group


class Authenticator:
    """Checks the credentials in hellos and commands. With no keys, it allows everything."""

    def __init__(self, keys: Keys | None, admin_secret: str | None) -> None:
        if admin_secret and not keys:
            raise ConfigError("an admin secret needs the job's secret too: set GROUPCOMM_SECRET")
        self._keys, self._admin = keys, admin_credential(admin_secret)

    def refusal(self, message: m.ToDriver, groups: Container[str]) -> m.Dismissed | m.Answer | None:
        """Return the reply that refuses this message, or None if the message is allowed."""
        if self._keys is None or not isinstance(message, m.Hello | m.Command):
            return None
        is_site = message.serial if isinstance(message, m.Hello) else message.site
        if is_site:
            return _refusal_of_site(self._keys, message)
        has_group_secret = compare_digest(message.credential, self._keys.credential(message.group))
        closed = f"its secret does not open group {message.group!r:.200}"
        if isinstance(message, m.Hello):
            return None if has_group_secret else m.Dismissed("unauthenticated", closed)
        has_job_secret = compare_digest(message.credential, self._keys.command_credential)
        if message.verb in (*READ_ONLY, *_OPEN_TO_TASKS):
            needs_group = message.group and message.verb not in ("launch", "locate")
            unknown = needs_group and message.group not in groups
            if has_group_secret and unknown:
                # The registry would suggest the name of another group.
                return m.Answer(error=f"the driver has no group {message.group!r:.200}")
            allowed, reason = has_job_secret or (has_group_secret and bool(message.group)), closed
        elif not has_job_secret:
            allowed, reason = False, "it needs the job's secret, and not a group's"
        else:
            allowed = not self._admin or compare_digest(message.admin_credential, self._admin)
            reason = f"the admin secret ({ADMIN_SECRET}) is wrong or missing"
        refusal = m.Answer(error=f"the driver refused the command: {reason}", unauthenticated=True)
        return None if allowed else refusal


def _refusal_of_site(keys: Keys, message: m.Hello | m.Command) -> m.Dismissed | m.Answer | None:
    """A site's own secret lets one name serve in one group, and be started by a launcher."""
    name = message.task if isinstance(message, m.Hello) else message.site
    genuine = keys.site_credential(message.group, name, message.serial)
    is_genuine = compare_digest(message.credential, genuine)
    if isinstance(message, m.Command):
        refusal = m.Answer(error="a site's secret gives no commands", unauthenticated=True)
        return None if is_genuine and message.verb in _OPEN_TO_SITES else refusal
    # These would let it hold up the group's start, or misreport links to other groups.
    asks_more = message.follows or message.contact.machine or message.min_tasks or message.launched
    if is_genuine and message.role == m.SITE and not asks_more:
        return None
    reason = f"its secret does not let {name!r:.200} do that in group {message.group!r:.200}"
    return m.Dismissed("unauthenticated", reason)
