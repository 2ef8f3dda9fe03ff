"""Whether the host at the other end of a TCP link still answers.

Its kernel does, however busy or late the task there is. So this tells a broken link from a wait.
"""

import math
import socket
import struct
import sys

_TCP_INFO = struct.Struct("=2xBB52xI")  # retransmissions, probes, ms since the last acknowledgement


def keep_alive(link: socket.socket, patience: float) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux" and link.family != socket.AF_UNIX:
        interval = min(math.ceil(patience / 4), 3600)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)


def unanswered_seconds(link: socket.socket) -> float:
    if sys.platform != "linux" or link.family == socket.AF_UNIX:
        return 0.0
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmissions, probes, milliseconds = _TCP_INFO.unpack(info)
    return float(milliseconds) / 1000 if retransmissions >= 2 or probes >= 2 else 0.0
