"""A socket between each pair of ranks, for messages that must arrive while a collective is stuck."""

import contextlib
import hmac
import json
import os
import secrets
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from hf_dsplugin.errors import RankError

Header = dict[str, Any]

_TOKEN_BYTES = 32
_UNREACHABLE_MS = 8000  # a machine that lost power closes no socket


class Link:
    """One peer. Sending never blocks, so a frozen peer can't freeze this rank."""

    def __init__(self, peer: socket.socket) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT") and peer.getpeername()[0] != peer.getsockname()[0]:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MS)
        self._connection = Connection(peer.detach())
        self._outbox: SimpleQueue[tuple[Header, bytes, Callable[[], None] | None] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True, name="dsplugin-send")
        # A forked data-loader worker would keep the socket open, and so hide this rank's death.
        os.register_at_fork(after_in_child=self._connection.close)

    def start(self, on_message: Callable[[Header, bytes], None], on_close: Callable[[], None]) -> None:
        self._writer.start()
        threading.Thread(target=self._read, args=(on_message, on_close), daemon=True, name="dsplugin-receive").start()

    def send(self, header: Header, payload: bytes = b"", on_sent: Callable[[], None] | None = None) -> None:
        self._outbox.put((header, payload, on_sent))

    def flush(self, seconds: float) -> None:
        """Sends what is queued, and nothing after it."""
        self._outbox.put(None)
        self._writer.join(seconds)

    def _write(self) -> None:
        while message := self._outbox.get():
            header, payload, on_sent = message
            with contextlib.suppress(OSError):  # the reader reports a closed link
                self._connection.send_bytes(json.dumps(header).encode() + b"\n" + payload)
            if on_sent:
                on_sent()

    def _read(self, on_message: Callable[[Header, bytes], None], on_close: Callable[[], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                header, _, payload = self._connection.recv_bytes().partition(b"\n")
                on_message(json.loads(header), payload)
        on_close()


def connect_all(rank: int, size: int, host: str, share: Callable[[Any], list[Any]], timeout: float) -> dict[int, Link]:
    """Links this rank to every other. `share` swaps a value among the ranks. The port closes once all are in."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    links: dict[int, Link] = {}
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=size) as server:
        server.settimeout(timeout)
        addresses = share([host, server.getsockname()[1], token.hex()])
        try:
            for lower, (address, port, their_token) in enumerate(addresses[:rank]):
                peer = socket.create_connection((address, port), timeout)
                peer.sendall(bytes.fromhex(their_token) + rank.to_bytes(4))
                links[lower] = Link(peer)
            while len(links) < size - 1:
                with server.accept()[0] as peer, contextlib.suppress(OSError):
                    peer.settimeout(10)
                    greeting = peer.makefile("rb", buffering=0).read(_TOKEN_BYTES + 4) or b""
                    if hmac.compare_digest(greeting[:_TOKEN_BYTES], token):
                        links[int.from_bytes(greeting[_TOKEN_BYTES:])] = Link(peer)
        except OSError as error:
            missing = min(set(range(size)) - {rank, *links})
            raise RankError(f"Rank {rank} has no link to rank {missing} at {addresses[missing][0]}: {error}") from None
    return links
