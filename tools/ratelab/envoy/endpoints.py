"""Builds the addresses, clusters and certificate of a lab's wiring."""

import datetime
from collections.abc import Sequence
from functools import cache
from typing import Any

from ratelab.envoy_config.message import Message, build_message, build_typed_config

CERTIFICATE_PATH = ".ratelab/tls.pem"
PROTOCOL_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
Address = dict[str, Any]
# The default of 1,024 concurrent requests would fail requests before the upstream is saturated.
_UNLIMITED = dict.fromkeys(["max_connections", "max_pending_requests", "max_requests"], 1_000_000)


def build_socket_address(address: str, port: int) -> Address:
    return {"socket_address": {"address": address, "port_value": port}}


def build_assignment(name: str, addresses: Sequence[Address], **endpoint_fields: Any) -> Message:
    endpoints = [{"endpoint": {"address": address}, **endpoint_fields} for address in addresses]
    return build_message({"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]})


def build_cluster(name: str, addresses: Sequence[Address], is_http2: bool = False, **options: Any) -> Message:
    """`options` are fields of HttpProtocolOptions."""
    protocol = {"http2_protocol_options": {}} if is_http2 else {"http_protocol_options": {"enable_trailers": True}}
    typed_options = build_typed_config(
        "upstreams.http.v3.HttpProtocolOptions", explicit_http_config=protocol, **options
    )
    return build_message(
        {
            "name": name,
            "circuit_breakers": {"thresholds": [_UNLIMITED]},
            "load_assignment": build_assignment(name, addresses),
            "typed_extension_protocol_options": {PROTOCOL_OPTIONS: typed_options},
        }
    )


@cache
def generate_certificate() -> str:
    """A key and its certificate, as PEM. They never leave Envoy's process, and are constant so that a lab converges."""
    from cryptography import x509  # slow to import, and needed only for TLS
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.derive_private_key(1, ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=ratelab")
    validity = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity)
    certificate = builder.sign(key, hashes.SHA256(), ecdsa_deterministic=True)
    pem = serialization.Encoding.PEM
    key_text = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (key_text + certificate.public_bytes(pem)).decode()
