"""A socket between each pair of ranks, for messages that must arrive while a collective is stuck."""

import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from hf_dsplugin.distributed.network import listen
from hf_dsplugin.distributed.waiting import Missing, in_background, name_ranks, wait_outside_call
from hf_dsplugin.errors import RankError

Header = dict[str, Any]

_TOKEN_BYTES = 32
_GREETING = struct.Struct(f"!{_TOKEN_BYTES}sI?")  # the listener's token, the caller's rank, and whether a sentinel
_LENGTHS = struct.Struct("!IQ")  # of a message's header and payload
_KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6}  # 8 s in all


class Link:
    """The connection to one peer. Sending never blocks, so a frozen peer can't freeze this rank.

    A machine that loses power closes no socket. So a peer on another host also has a `sentinel`, a socket that carries
    nothing but TCP keepalives. The peer's kernel answers those however busy the rank is, and however much lies unread.
    """

    def __init__(self, peer: socket.socket, sentinel: socket.socket | None = None) -> None:
        self._socket, self._sentinel = peer, sentinel
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._outbox: SimpleQueue[tuple[Header, bytes, Callable[[], None] | None] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True, name="dsplugin-send")
        # A forked data-loader worker would keep the socket open, and so hide this rank's death.
        os.register_at_fork(after_in_child=self._disown)

    def start(self, on_message: Callable[[Header, bytes], None], on_close: Callable[[], None]) -> None:
        self._writer.start()
        threading.Thread(target=self._read, args=(on_message, on_close), daemon=True, name="dsplugin-receive").start()
        if self._sentinel:
            threading.Thread(target=self._guard, args=(self._sentinel,), daemon=True, name="dsplugin-sentinel").start()

    def send(self, header: Header, payload: bytes = b"", on_sent: Callable[[], None] | None = None) -> None:
        self._outbox.put((header, payload, on_sent))

    def flush(self, seconds: float) -> None:
        """Sends what is queued, and nothing after it."""
        self._outbox.put(None)
        self._writer.join(seconds)

    def _write(self) -> None:
        while message := self._outbox.get():
            header, payload, on_sent = message
            encoded = json.dumps(header).encode()
            with contextlib.suppress(OSError):  # the reader reports a closed link
                self._socket.sendall(b"".join([_LENGTHS.pack(len(encoded), len(payload)), encoded, payload]))
            if on_sent:
                on_sent()

    def _read(self, on_message: Callable[[Header, bytes], None], on_close: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            while True:
                header_bytes, payload_bytes = _LENGTHS.unpack(_receive(self._socket, _LENGTHS.size))
                message = _receive(self._socket, header_bytes + payload_bytes)
                on_message(json.loads(message[:header_bytes]), message[header_bytes:])
        on_close()

    def _guard(self, sentinel: socket.socket) -> None:
        sentinel.settimeout(None)
        sentinel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(vars(socket).__contains__, _KEEPALIVE):
            sentinel.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
        try:
            sentinel.recv(1)  # returns if the peer exits, whose last messages the reader must still get
        except OSError:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _disown(self) -> None:
        self._socket.close()
        if self._sentinel:
            self._sentinel.close()


def _receive(peer: socket.socket, nbytes: int) -> bytes:
    pieces = []
    while nbytes:
        pieces.append(piece := peer.recv(nbytes, socket.MSG_WAITALL))
        if not piece:
            raise ConnectionResetError
        nbytes -= len(piece)
    return b"".join(pieces)


def connect_all(rank: int, size: int, host: str, share: Callable[[Any], list[Any]], timeout: float) -> dict[int, Link]:
    """Links this rank to every other. `share` swaps a value among the ranks. The port closes once all are in."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    with listen(host, backlog=2 * size) as server:
        addresses = share([host, server.getsockname()[1], token.hex()])
        peers = [peer for peer in range(size) if peer != rank]
        remote = [peer for peer in peers if addresses[peer][0] != host]
        wanted = sorted([(peer, False) for peer in peers] + [(peer, True) for peer in remote])
        sockets: dict[tuple[int, bool], socket.socket] = {}  # by peer, and whether it is the sentinel

        def connect() -> None:
            """Each rank calls the lower ones, and answers the higher."""
            for peer, is_sentinel in (key for key in wanted if key[0] < rank):
                address, port, their_token = addresses[peer]
                try:
                    connection = socket.create_connection((address, port))
                    connection.sendall(_GREETING.pack(bytes.fromhex(their_token), rank, is_sentinel))
                except OSError as error:
                    raise RankError(f"Rank {rank} has no link to rank {peer} at {address}: {error}") from None
                sockets[peer, is_sentinel] = connection
            while len(sockets) < len(wanted):
                with server.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.settimeout(10)
                    given, peer, is_sentinel = _GREETING.unpack(_receive(connection, _GREETING.size))
                    if hmac.compare_digest(given, token):
                        sockets[peer, is_sentinel] = connection.dup()

        def missing() -> Missing:
            unlinked = sorted({peer for peer, is_sentinel in wanted if (peer, is_sentinel) not in sockets})
            places = ", ".join(dict.fromkeys(addresses[peer][0] for peer in unlinked))
            return Missing(f"{name_ranks(unlinked)} (no link to {places})")

        connecting = in_background(connect)
        try:
            wait_outside_call(connecting.done, missing, rank, timeout)
        finally:
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)  # closing alone would leave a thread in `accept`
        connecting.result()
    return {peer: Link(sockets[peer, False], sockets.get((peer, True))) for peer in peers}
