"""A container that behaves like a child process: its streams, its signals, its status, and nothing left behind."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import socket
import sys
import tarfile
import threading
from collections.abc import Iterator
from typing import Any

from docker.errors import DockerException
from docker.utils.socket import frames_iter

from tflaunch.launch.engine import connect
from tflaunch.protocol.errors import CommandNotFound, TflaunchError
from tflaunch.protocol.messages import say

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# What Docker's init prints when the image lacks the program.
NO_TFLAUNCH = b"exec tflaunch failed"


def run_container(client: Any, settings: dict[str, Any], files: dict[str, bytes], grace_seconds: int) -> int:
    name = f"tflaunch-{os.urandom(6).hex()}"
    pending: list[int] = []
    for number in FORWARDED:
        signal.signal(number, lambda received, _: pending.append(received))
    with _removed_afterwards(name, grace_seconds):
        container = client.containers.create(name=name, init=True, stdin_open=True, **settings)
        container.put_archive("/", _archive(files))
        stream = container.attach_socket(params=dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1))
        if pending:
            return 128 + pending[0]
        container.start()
        _forward_signals(container, pending)
        # The SDK gives a read-only wrapper for a Unix socket, and sets a deadline that a quiet job would pass.
        connection = getattr(stream, "_sock", stream)
        connection.settimeout(None)
        threading.Thread(target=_send_input, args=(connection,), daemon=True).start()
        try:
            last_output = _copy_output(stream)
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        status: int = container.wait()["StatusCode"]
        container.reload()
    if status and container.attrs["State"].get("OOMKilled"):
        say("the container ran out of memory; raise deploy.memory, or use less")
    if status == CommandNotFound.status and NO_TFLAUNCH in last_output:
        raise CommandNotFound(f"{settings['image']} has no tflaunch", "build it from the Dockerfile of `tflaunch init`")
    return status


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, data in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def _forward_signals(container: Any, pending: list[int]) -> None:
    def send(number: int, _: object = None) -> None:
        # It may have ended a moment ago.
        with contextlib.suppress(DockerException, OSError):
            container.kill(int(number))

    for number in FORWARDED:
        signal.signal(number, send)
    for early in pending:
        send(early)


def _send_input(connection: socket.socket) -> None:
    # A background job that reads the terminal then gets an error, where it would have been stopped.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTTIN, *FORWARDED))
    with contextlib.suppress(OSError):
        while sys.stdin and (data := os.read(0, 1 << 16)):
            connection.sendall(data)
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)


def _copy_output(stream: Any) -> bytes:
    """Copy each stream to its like here until the container ends. Returns the last piece."""
    data = b""
    # The engine resets the connection when a job ends with input unread.
    with contextlib.suppress(ConnectionResetError):
        for descriptor, data in frames_iter(stream, tty=False):
            _write(descriptor, data)
    return data


def _write(descriptor: int, data: bytes) -> None:
    try:
        with open(descriptor, "wb", closefd=False) as output:
            output.write(data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TflaunchError(f"cannot write the job's output, so it is stopped: {error.strerror}") from None


@contextlib.contextmanager
def _removed_afterwards(name: str, grace_seconds: int) -> Iterator[None]:
    """A child removes the container when the block ends or this process is killed. It holds the lease until then."""
    read_end, write_end = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.setsid()
            os.close(write_end)
            os.closerange(0, 3)
            os.read(read_end, 1)
            container = connect().containers.get(name)
            container.stop(timeout=grace_seconds)
            container.remove(force=True, v=True)
        finally:
            os._exit(0)
    os.close(read_end)
    try:
        yield
    finally:
        os.close(write_end)
        os.waitpid(child, 0)
