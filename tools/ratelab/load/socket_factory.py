"""Opens sockets to one listener."""

import _socket
import socket
import ssl
from typing import cast
from urllib.parse import urlsplit


class SocketFactory:
    def __init__(self, url: str, alpn_protocol: str) -> None:
        self.url = urlsplit(url)
        self.tls = ssl.create_default_context() if self.url.scheme == "https" else None
        if self.tls:
            self.tls.set_alpn_protocols([alpn_protocol])
        self.peer: tuple[int, tuple[str, int]] | None = None

    def create_socket(self, timeout: float) -> socket.socket:
        """Return a connected non-blocking socket. With HTTPS, the certificate is verified."""
        try:
            sock = self._connect_tcp(timeout)
        except OSError:
            self.peer = None
            raise
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.tls:
            sock = self.tls.wrap_socket(sock, server_hostname=self.url.hostname)
        else:
            # The bare socket, without gevent's wrapper around each call.
            sock = cast(socket.socket, _socket.socket(fileno=sock.detach()))
        sock.setblocking(False)
        return sock

    def _connect_tcp(self, timeout: float) -> socket.socket:
        """Name resolution needs a thread, so the resolved address is cached until a connection fails."""
        if self.peer is None:
            sock = socket.create_connection((self.url.hostname, self.url.port or (443 if self.tls else 80)), timeout)
            self.peer = sock.family, sock.getpeername()
            return sock
        family, address = self.peer
        sock = socket.socket(family)
        sock.settimeout(timeout)
        sock.connect(address)
        return sock
