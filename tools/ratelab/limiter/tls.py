"""TLS contexts from environment variables."""

import logging
import ssl
from contextlib import suppress
from typing import Any

from ratelab.errors import InputError
from ratelab.limiter.environment import EnvironmentReader

log = logging.getLogger(__name__)


def create_client_context(env: EnvironmentReader, ca_name: str, cert_name: str, key_name: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Python 3.13 is strict by default, and rejects an authority without keyUsage, which Go accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    name = ca_name
    try:
        if env.get_text(ca_name):
            context.load_verify_locations(env.get_file(ca_name))
        if env.get_text(name := cert_name):
            context.load_cert_chain(env.get_file(cert_name), env.get_file(key_name))
    except ssl.SSLError as error:
        raise InputError(name, f"a certificate or key cannot be used: {error}", "Use PEM files.") from None
    return context


class ServerTls:
    """The gRPC listener's TLS. A handshake reloads the certificate if its files have changed."""

    def __init__(self, env: EnvironmentReader) -> None:
        self._files = env.get_file("GRPC_SERVER_TLS_CERT"), env.get_file("GRPC_SERVER_TLS_KEY")
        self._client_ca = env.get_file("GRPC_CLIENT_TLS_CACERT") if env.get_text("GRPC_CLIENT_TLS_CACERT") else None
        self._client_name = env.get_text("GRPC_CLIENT_TLS_SAN").lower()
        if self._client_name and not self._client_ca:
            raise InputError("GRPC_CLIENT_TLS_SAN", "no client certificate is requested", "Set GRPC_CLIENT_TLS_CACERT.")
        self._fingerprint = self._compute_fingerprint()
        try:
            self.context = self._current_context = self._create_context()
        except ssl.SSLError as error:
            cause = f"a certificate or key cannot be used: {error}"
            raise InputError("GRPC_SERVER_USE_TLS", cause, "Use PEM files.") from None
        self.context.sni_callback = self._select_context

    def is_authorized(self, certificate: Any) -> bool:
        """Whether a client's verified certificate is valid for GRPC_CLIENT_TLS_SAN."""
        if not (name := self._client_name):
            return True
        names = {value.lower() for kind, value in certificate.get("subjectAltName", ()) if kind != "email"}
        return name in names or f"*.{name.partition('.')[2]}" in names

    def _create_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2"])
        context.load_cert_chain(*self._files)
        if self._client_ca:
            context.load_verify_locations(self._client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _compute_fingerprint(self) -> object:
        with suppress(OSError):
            return [file.read_bytes() for file in self._files]
        return None

    def _select_context(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if (fingerprint := self._compute_fingerprint()) != self._fingerprint:
            self._fingerprint = fingerprint
            try:
                self._current_context = self._create_context()
            except OSError as error:
                log.error("GRPC_SERVER_TLS_CERT cannot be reloaded, so the old certificate stays: %s", error)
        connection.context = self._current_context
