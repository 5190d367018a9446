"""A lease for one more process of a running job. See inside/devices/booking.py, which runs this as a program."""

from __future__ import annotations

import json
import os
import socket
import sys
import time

from msgspec.structs import replace

from tflaunch.host import leases
from tflaunch.host.nvml import Query
from tflaunch.host.read import read_host
from tflaunch.plan.sharing import Sharing
from tflaunch.protocol.lease_files import open_leases
from tflaunch.spec.model import Gpus


def book(wanted_mib: dict[str, int], process: socket.socket) -> str | None:
    """Returns why there is no room."""
    gpus = [gpu for gpu in read_host(os.environ, Query()).devices if gpu.uuid in wanted_mib]
    with leases.locked(leases.lease_folders(os.environ)) as folders:
        # It skips the line, which may be waiting for this job to end.
        holders = [lease for lease in leases.live_leases(folders, sweep=True) if not lease.waiting]
        own = [lease for lease in holders if lease.token in leases.inherited_tokens(os.environ)]
        if not own or any(lease.exclusive for lease in own):
            return None
        sharing = Sharing(holders)
        for gpu in gpus:
            if obstacle := sharing.obstacle(gpu, Gpus(), wanted_mib[gpu.uuid]):
                return f"{gpu.title}: {obstacle}"
        held, before = leases.HeldLease(os.urandom(8).hex()), open_leases()
        lease = replace(own[-1], token=held.token, pid=os.getppid(), since=time.time(), within=())
        held.write(replace(lease, uuids=tuple(wanted_mib), booked_mib=wanted_mib), folders)
        socket.send_fds(process, [b"lease"], [each for each in open_leases() if each not in before])
    return None


if __name__ == "__main__":
    print(book(json.loads(sys.argv[1]), socket.socket(fileno=0)) or "")
