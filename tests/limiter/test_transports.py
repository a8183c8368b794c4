"""Unix sockets, passwords and TLS, towards Redis and towards Envoy."""

import shutil
import socket
import ssl
import tempfile

import grpc
import pytest

from ratelab.limiter.grpc import HEALTH_CHECK
from support.limiter import Limiter, create_certificate
from support.redis_server import RedisServer
from support.rules import format_hourly_limit, format_rule_file
from support.waiting import reserve_ports, wait_until

RULES = format_rule_file(f"key: user, {format_hourly_limit(1)}")


@pytest.fixture
def socket_directory():
    with tempfile.TemporaryDirectory() as directory:  # tmp_path can exceed the length limit of a socket path
        yield directory


def test_unix_sockets_work_and_a_stale_one_is_replaced(tmp_path, socket_directory):
    with RedisServer(tmp_path, "--unixsocket", f"{socket_directory}/redis"):
        for expected in (200, 429):
            with Limiter(
                tmp_path, RULES, REDIS_URL=f"{socket_directory}/redis", GRPC_UDS=f"{socket_directory}/grpc"
            ) as limiter:
                limiter.wait_healthy()
                assert limiter.send_requests(1, user="a") == [expected]
                with grpc.insecure_channel(
                    f"unix:{socket_directory}/grpc", [("grpc.default_authority", "limiter")]
                ) as channel:
                    assert channel.unary_unary(HEALTH_CHECK)(b"") == b"\x08\x01"


@pytest.mark.parametrize(
    ("auth", "is_valid"),
    [("s3cret", True), (":s3cret", True), ("ann:s3cret:2", True), ("s3cret-not", False), ("", False)],
)
def test_passwords_authenticate_and_are_never_logged(tmp_path, auth, is_valid):
    options = ["--requirepass", "s3cret", "--user", "ann", "on", ">s3cret:2", "~*", "+@all"]
    with (
        RedisServer(tmp_path, *options, password="s3cret") as redis,
        Limiter(tmp_path, RULES, REDIS_AUTH=auth, LOG_LEVEL="debug", **redis.environment) as limiter,
    ):
        wait_until(lambda: limiter.get_runtime()["store"]["reason"] == (None if is_valid else "auth"))
        assert limiter.send_requests(2, user="a") == ([200, 429] if is_valid else [400, 400])
        assert "s3cret" not in limiter.stderr.read_text() + str(limiter.get_runtime())


@pytest.mark.parametrize("trusted", [True, False])
def test_tls_to_redis_verifies_the_certificate(tmp_path, certificate, trusted):
    (cert, key), (port,) = certificate, reserve_ports(1)
    options = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    tls = {"REDIS_TLS": True, "REDIS_TLS_CLIENT_CERT": cert, "REDIS_TLS_CLIENT_KEY": key}
    tls |= {"REDIS_SOCKET_TYPE": "tcp", "REDIS_URL": f"127.0.0.1:{port}", "REDIS_TLS_CACERT": cert if trusted else ""}
    with RedisServer(tmp_path, *options), Limiter(tmp_path, RULES, **tls) as limiter:
        wait_until(lambda: limiter.get_runtime()["store"]["reason"] == (None if trusted else "tls"))
        assert limiter.send_requests(2, user="a") == ([200, 429] if trusted else [400, 400])


def test_grpc_over_tls_can_require_a_client_certificate(tmp_path, certificate):
    cert, key = certificate
    tls = {"GRPC_SERVER_USE_TLS": True, "GRPC_SERVER_TLS_CERT": cert, "GRPC_SERVER_TLS_KEY": key}

    def check_health(*pem_files):
        credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in pem_files))
        with grpc.secure_channel(f"127.0.0.1:{limiter.grpc_port}", credentials) as channel:
            return channel.unary_unary(HEALTH_CHECK)(b"")

    tls |= {"BACKEND_TYPE": "memory", "GRPC_CLIENT_TLS_CACERT": cert}
    with Limiter(tmp_path, RULES, GRPC_CLIENT_TLS_SAN="other.example", **tls) as limiter, pytest.raises(grpc.RpcError):
        check_health(cert, key, cert)
    with Limiter(tmp_path, RULES, GRPC_CLIENT_TLS_SAN="test.example", **tls) as limiter:
        assert check_health(cert, key, cert) == b"\x08\x01"
        with pytest.raises(grpc.RpcError):
            check_health(cert)


def test_a_changed_grpc_certificate_is_reloaded(tmp_path, certificate):
    cert, key = files = create_certificate(tmp_path)
    tls = {"GRPC_SERVER_USE_TLS": True, "GRPC_SERVER_TLS_CERT": cert, "GRPC_SERVER_TLS_KEY": key}
    with Limiter(tmp_path, RULES, BACKEND_TYPE="memory", **tls) as limiter:
        served = [cert.read_text(), certificate[0].read_text()]  # half a pair is not used
        for source, destination, expected in zip(certificate, files, served, strict=True):
            shutil.copy(source, destination)
            assert ssl.get_server_certificate(("127.0.0.1", limiter.grpc_port)) == expected


@pytest.mark.parametrize("socket_type", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_a_unix_socket_in_use_is_not_removed(tmp_path, socket_directory, socket_type):
    with socket.socket(socket.AF_UNIX, socket_type) as owner:
        owner.bind(f"{socket_directory}/grpc")
        if socket_type == socket.SOCK_STREAM:
            owner.listen()
        limiter = Limiter(tmp_path, RULES, BACKEND_TYPE="memory", GRPC_UDS=f"{socket_directory}/grpc")
        assert limiter.spawn().wait(30) == 2
    assert "GRPC_UDS: cannot listen" in limiter.stderr.read_text()
