"""Rules from an xDS management server."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from ratelab.limiter.messages_pb2 import DiscoveryRequest, DiscoveryResponse, RateLimitConfig
from ratelab.limiter.xds_client import STREAM_RESOURCES
from ratelab.rules.xds import TYPE_URL
from support.limiter import BUNDLED, Limiter, get_upstream_command
from support.waiting import reserve_ports, wait_until

HOUR = 3


class ManagementServer:
    """Replies to each DiscoveryRequest with the next item of `responses`."""

    def __init__(self, port, credentials):
        self.requests, self.responses, self.metadata = queue.Queue(), queue.Queue(), {}
        service, method = STREAM_RESOURCES.strip("/").split("/")
        codecs = DiscoveryRequest.FromString, DiscoveryResponse.SerializeToString
        handlers = {method: grpc.stream_stream_rpc_method_handler(self.stream_resources, *codecs)}
        self.server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(service, handlers)])
        self.server.add_secure_port(f"127.0.0.1:{port}", credentials)

    def stream_resources(self, requests, context):
        self.metadata = dict(context.invocation_metadata())
        for request in requests:
            self.requests.put(request)
            if not (response := self.responses.get(timeout=60)):
                return
            yield response

    def publish_limit(self, version, limit, key="user"):
        """Return the limiter's acknowledgement."""
        descriptor = {"key": key, "rate_limit": {"unit": HOUR, "requests_per_unit": limit}}
        config = RateLimitConfig(name="gateway", domain="edge", descriptors=[descriptor])
        resource = {"type_url": TYPE_URL, "value": config.SerializeToString()}
        self.responses.put(
            DiscoveryResponse(version_info=version, nonce=version, type_url=TYPE_URL, resources=[resource])
        )
        return self.requests.get(timeout=30)

    def __enter__(self):
        self.server.start()
        return self

    def __exit__(self, *_):
        self.responses.put(None)
        self.server.stop(0).wait()


@pytest.mark.parametrize("get_command", [lambda: BUNDLED, get_upstream_command], ids=["bundled", "upstream"])
def test_updates_are_acknowledged_or_rejected_and_survive_a_server_restart(get_command, tmp_path, certificate, redis):
    (cert, key), (port,) = certificate, reserve_ports(1)
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    settings = {"SERVER_URL": f"127.0.0.1:{port}", "NODE_ID": "node-1", "CLIENT_ADDITIONAL_HEADERS": "x-token:abc"}
    settings |= {"SERVER_USE_TLS": True, "SERVER_TLS_CACERT": cert, "CLIENT_TLS_CERT": cert, "CLIENT_TLS_KEY": key}
    settings |= {"SERVER_TLS_SAN": "test.example", "SERVER_CONNECT_RETRY_INTERVAL": "20ms"}
    environment = {f"CONFIG_GRPC_XDS_{name}": value for name, value in settings.items()} | redis.environment
    environment |= {"FORCE_START_WITHOUT_INITIAL_CONFIG": True, "HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED": True}
    environment |= {"CONFIG_TYPE": "GRPC_XDS_SOTW", "XDS_CLIENT_BACKOFF_INITIAL_INTERVAL": "20ms"}
    with Limiter(tmp_path, {}, get_command(), **environment) as limiter:
        assert (limiter.get_health()[0], limiter.send_requests(1, user="a")) == (500, [400])
        with ManagementServer(port, credentials) as server:
            request = server.requests.get(timeout=30)
            assert (request.node.id, request.type_url, server.metadata["x-token"]) == ("node-1", TYPE_URL, "abc")
            acknowledgement = server.publish_limit("1", 1)
            assert (acknowledgement.version_info, acknowledgement.HasField("error_detail")) == ("1", False)
            limiter.wait_healthy()
            rejection = server.publish_limit("2", 9, key="")
            assert (rejection.version_info, rejection.response_nonce) == ("1", "2")
            assert "key" in rejection.error_detail.message
        assert limiter.send_requests(2, user="a") == [200, 429]
        with ManagementServer(port, credentials) as server:
            server.requests.get(timeout=30)
            server.publish_limit("3", 3)
            wait_until(lambda: "requests_per_unit=3" in limiter.get_listing()[0])
            assert limiter.send_requests(2, user="a") == [200, 429]
