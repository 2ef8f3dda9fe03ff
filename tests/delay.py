"""Passes packets between two tap devices, each after a delay, for kernels that lack netem.

Usage: delay.py NEAR FAR MILLISECONDS. It prints a line once both devices are open.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_VNET_HEADER, CHECKSUMS_AND_TSO = 0x5002, 0x3


def open_tap(name):
    """With offloads, a packet carries up to 64 KiB, so that Python keeps up with a fast link."""
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITH_VNET_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUMS_AND_TSO)
    return tap


def main():
    near, far = map(open_tap, sys.argv[1:3])
    seconds, held = float(sys.argv[3]) / 1e3, deque()
    print("open", flush=True)
    while True:
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        for tap in select.select([near, far], [], [], wait)[0]:
            held.append((time.monotonic() + seconds, near + far - tap, os.read(tap, 1 << 17)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    main()
