"""Keeping other machines away from the workers of a cluster that is all on this one.

TensorFlow's server has no authentication, and listens on every interface whatever address it is given. So once it has
started, its socket is tied to the loopback interface.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from tflaunch.inside.job import Job

LOOPBACK_ADDRESS = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
# As /proc/net/tcp and tcp6 write them: 127.x.x.x, the same within IPv6, and ::1.
LOOPBACK_IN_PROC = re.compile(r"((0{16}FFFF0000)?\w{6}7F|0{24}01000000):\w+")
LISTENING = "0A"


def close_to_other_machines(job: Job) -> None:
    if not all(map(LOOPBACK_ADDRESS.fullmatch, job.plan.peers)):
        return
    # NCCL would open ports of its own on the first network interface.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    port = int(job.plan.peers[job.plan.rank].rpartition(":")[2])
    try:
        for listener in _own_sockets(port, listening=True):
            if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        for early_visitor in _own_sockets(port, listening=False):
            with contextlib.suppress(OSError):  # It has already left.
                early_visitor.shutdown(socket.SHUT_RDWR)
    except OSError as error:
        job.notice(
            f"warning: other machines can reach TensorFlow's port {port}, which has no authentication "
            f"({error.strerror}); closing it needs Linux 5.7 or later, or a firewall"
        )


def _own_sockets(port: int, listening: bool) -> Iterator[socket.socket]:
    """This process's sockets on that port: those that listen, or those connected to another machine."""
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    wanted = {
        f"socket:[{row[9]}]"
        for row in rows
        if row[1].endswith(f":{port:04X}") and (row[3] == LISTENING) == listening and not LOOPBACK_IN_PROC.match(row[2])
    }
    for descriptor in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{descriptor}").rpartition("/")[2] in wanted:
            with socket.socket(fileno=os.dup(int(descriptor))) as own:
                yield own
