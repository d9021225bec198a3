"""Asks a running ssh for TCP connections through its control socket, as OpenSSH's PROTOCOL.mux describes.

`ssh -W` asks the same, but it costs a process for each, and it hides a far end that closes first.
"""

import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

_HELLO, _VERSION = 1, 4
_NEW_STDIO_FORWARD, _SESSION_OPENED = 0x10000008, 0x80000006


class Forwarded:
    """A TCP connection that ssh carries. It works like a socket, for paramiko too.

    Each direction has a socket of its own, since ssh ends a direction by closing it.
    """

    def __init__(self, incoming: socket.socket, outgoing: socket.socket, control: socket.socket) -> None:
        self._sockets = incoming, outgoing, control
        self.recv, self.fileno = incoming.recv, incoming.fileno
        self.send, self.sendall = outgoing.send, outgoing.sendall
        self._closed = False  # paramiko reads this

    def settimeout(self, seconds: float | None) -> None:
        for each in self._sockets:
            each.settimeout(seconds)

    def shutdown(self, how: int, /) -> None:
        incoming, outgoing, _ = self._sockets
        if how != socket.SHUT_WR:
            incoming.shutdown(how)
        if how != socket.SHUT_RD:
            outgoing.shutdown(how)

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)  # which wakes a thread that reads
        for each in self._sockets:
            each.close()


def is_live(path: Path) -> bool:
    """Returns whether an ssh answers at this control socket."""
    try:
        _greet(path, 5).close()
    except OSError:
        return False
    return True


def forward(path: Path, host: str, port: int, timeout: float) -> Forwarded:
    """Returns a connection that the far end of that ssh has made. Raises OSError."""
    with ExitStack() as ours:
        control = ours.enter_context(_greet(path, timeout))
        name = host.encode()
        request = struct.pack(f">IIII{len(name)}sI", _NEW_STDIO_FORWARD, 0, 0, len(name), name, port)
        _send(control, request)
        ends = []
        for _ in ("its input", "its output"):
            near, far = socket.socketpair()
            ends.append(ours.enter_context(near))
            with far:
                socket.send_fds(control, [b"\0"], [far.fileno()])
        if _receive_type(control) != _SESSION_OPENED:
            raise ConnectionRefusedError
        ours.pop_all()
    return Forwarded(ends[1], ends[0], control)


def _greet(path: Path, timeout: float) -> socket.socket:
    with ExitStack() as ours:
        control = ours.enter_context(socket.socket(socket.AF_UNIX))
        control.settimeout(timeout)
        control.connect(str(path))
        _send(control, struct.pack(">II", _HELLO, _VERSION))
        if _receive_type(control) != _HELLO:
            raise ConnectionResetError
        ours.pop_all()
    return control


def _send(control: socket.socket, message: bytes) -> None:
    control.sendall(struct.pack(">I", len(message)) + message)


def _receive_type(control: socket.socket) -> int:
    """Reads one message, and returns its type."""
    size = int.from_bytes(_receive(control, 4), "big")
    return int.from_bytes(_receive(control, size)[:4], "big")


def _receive(control: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := control.recv(size - len(data))):
            raise ConnectionResetError
        data += chunk
    return data
