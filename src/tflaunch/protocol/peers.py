"""A small channel between the workers of a cluster, each connected to the chief.

TensorFlow waits an hour for a missing worker and never says which. So the workers first meet here, on the port that
the chief's TensorFlow server takes over afterwards; the connections outlive the listener.
"""

from __future__ import annotations

import contextlib
import json
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from tflaunch.protocol.errors import TryLater

HEADER = struct.Struct("!8sQ")
MAGIC = b"tflaunch"
GREETING_S = 5.0
MAX_GREETING_BYTES = 1 << 20
RETRY_S = 0.1


class PeerLost(TryLater):
    def __init__(self, peers: Sequence[str], rank: int) -> None:
        super().__init__(f"worker {rank} ({peers[rank]}) has gone", "start all of the workers again")
        self.rank = rank


class Peers:
    def __init__(self, addresses: Sequence[str], rank: int, timeout: float, purpose: str) -> None:
        """Wait until every worker has come for the same purpose."""
        self.addresses = addresses
        self.rank = rank
        self.links: dict[int, socket.socket] = {}
        self._meeting = [purpose, list(addresses)]
        deadline = time.monotonic() + timeout
        missing = self._visit(deadline) if rank else self._host(deadline)
        if missing:
            names = ", ".join(f"worker {other} ({addresses[other]})" for other in missing)
            raise TryLater(
                f"{names} did not connect within {timeout:g}s",
                "check that it was started and that the port is open, or raise workers.timeout",
            )
        for link in self.links.values():
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A machine that loses power closes nothing: notice its silence within two minutes.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    def exchange(self, value: Any) -> list[Any]:
        """Every worker's value, by rank."""
        if self.rank:
            self.send(0, value)
            return list(self.receive(0))
        values = [value, *(self.receive(rank) for rank in sorted(self.links))]
        for rank in self.links:
            self.send(rank, values)
        return json.loads(json.dumps(values))  # type: ignore[no-any-return]

    def broadcast(self, data: bytes) -> bytes:
        """The chief's bytes."""
        if self.rank:
            return self._receive_bytes(0)
        for rank in self.links:
            self._send_bytes(rank, data)
        return data

    def send(self, rank: int, value: object) -> None:
        self._send_bytes(rank, json.dumps(value).encode())

    def receive(self, rank: int) -> Any:
        return json.loads(self._receive_bytes(rank))

    def with_news(self) -> list[int]:
        """The linked workers that have sent something or have gone."""
        ready = select.select(self.links.values(), [], [], 0)[0]
        return [rank for rank, link in self.links.items() if link in ready]

    def _send_bytes(self, rank: int, data: bytes) -> None:
        try:
            _write(self.links[rank], data)
        except OSError:
            raise PeerLost(self.addresses, rank) from None

    def _receive_bytes(self, rank: int) -> bytes:
        try:
            return _read(self.links[rank])
        except OSError:
            raise PeerLost(self.addresses, rank) from None

    def _missing(self) -> list[int]:
        return [rank for rank in range(1, len(self.addresses)) if rank not in self.links]

    def _host(self, deadline: float) -> list[int]:
        gave_up = set()
        with _listen(self.addresses[0]) as listener:
            while self._missing() and (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                with contextlib.suppress(socket.timeout):
                    self._admit(listener.accept()[0])
                for rank in self.with_news():  # Nobody speaks before the start, so this one gave up.
                    self.links.pop(rank).close()
                    gave_up.add(rank)
                if self._missing():
                    self._announce()
        self._announce()
        # One that started earlier has given up earlier, for the same cause.
        return [rank for rank in self._missing() if rank not in gave_up] or self._missing()

    def _admit(self, link: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            link.settimeout(GREETING_S)
            meeting, rank = json.loads(_read(link, MAX_GREETING_BYTES))
            if meeting == self._meeting and rank in range(1, len(self.addresses)):
                self.links[rank] = link
                return
        link.close()

    def _announce(self) -> None:
        for rank in self.links:
            with contextlib.suppress(PeerLost):
                self.send(rank, {"missing": self._missing()})

    def _visit(self, deadline: float) -> list[int]:
        missing = [0]
        while missing and (left := deadline - time.monotonic()) > 0:
            try:
                link = socket.create_connection(_split(self.addresses[0]), min(left, GREETING_S))
                _write(link, json.dumps([self._meeting, self.rank]).encode())
                while missing:
                    link.settimeout(max(deadline - time.monotonic(), RETRY_S))
                    missing = json.loads(_read(link, MAX_GREETING_BYTES))["missing"]
                self.links[0] = link
            except (OSError, ValueError, TypeError):
                # The name may not resolve yet, or the port may still belong to the chief of an earlier attempt.
                time.sleep(RETRY_S)
        return missing


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _listen(address: str) -> socket.socket:
    host, port = _split(address)
    try:
        if host == "localhost" or host.startswith("127."):
            return socket.create_server((host, port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise TryLater(f"the chief cannot listen at {address}: {error.strerror}", "free that port") from None


def _write(link: socket.socket, data: bytes) -> None:
    link.sendall(HEADER.pack(MAGIC, len(data)) + data)


def _read(link: socket.socket, most: int | None = None) -> bytes:
    magic, size = HEADER.unpack(_read_exactly(link, HEADER.size))
    if magic != MAGIC or (most and size > most):
        raise ConnectionError
    return _read_exactly(link, size)


def _read_exactly(link: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        chunk = link.recv(min(size - len(data), 1 << 20))
        if not chunk:
            raise ConnectionError
        data += chunk
    return bytes(data)
