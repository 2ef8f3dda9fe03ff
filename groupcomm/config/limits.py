"""Bounds on what comes from the network, set above real use. docs/security.md lists them."""

MAX_TASKS = 16_384  # in one group, counting those that wait to join
MAX_GROUPS = 4096  # in use or listed in the job
MAX_CONTROL_BYTES = 4 << 20  # a message to the driver
MAX_TEXT = 2000  # a reason, a host name or an address
MAX_STACK = 8000  # characters
MAX_DESCRIPTION_BYTES = 4 << 30  # a value, without its arrays' bytes
MAX_VALUE_BYTES = 1 << 40
MAX_UNFINISHED_HANDSHAKES = 512  # incoming, at each task
MAX_RELAYED = 512  # links through one task, and as many again to the driver
HANDSHAKE_SECONDS = 10.0
MAX_STORE_BYTES = 64 << 20  # a group's key-value store
MAX_LAUNCHERS = 16_384  # at one driver
MAX_DRIVERS = 16  # on a task's list
MAX_REVOCATIONS = 4096  # names, in one group
REMEMBERED_TASKS = 1000  # former members, in one group
