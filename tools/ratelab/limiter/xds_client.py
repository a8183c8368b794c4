"""CONFIG_TYPE=GRPC_XDS_SOTW: receives the rules from a management server, over aggregated state-of-the-world xDS."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn, TypeAlias

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from grpclib.client import Channel, StreamStreamMethod
from grpclib.config import Configuration
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from ratelab.errors import InputError
from ratelab.limiter.environment import format_address
from ratelab.limiter.messages_pb2 import DiscoveryRequest, DiscoveryResponse, RateLimitConfig
from ratelab.limiter.settings import RuleSettings, XdsSettings
from ratelab.rules import RuleSet, parse_domain
from ratelab.rules.xds import TYPE_URL, convert_xds_config

RuleReloader: TypeAlias = Callable[[Callable[[], RuleSet]], Awaitable[str | None]]

STREAM_RESOURCES = "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
INVALID_ARGUMENT = 3

log = logging.getLogger(__name__)


async def watch_server(xds: XdsSettings, settings: RuleSettings, reload_rules: RuleReloader) -> NoReturn:
    """While the server is unreachable, the last rules stay."""
    config, last_cause = Configuration(ssl_target_name_override=xds.server_name), ""
    while True:
        try:
            async with Channel(*xds.address, ssl=xds.tls, config=config) as channel:
                await _receive_updates(channel, xds, settings, reload_rules)
            cause = "it ended the stream"
        except (OSError, GRPCError, ProtocolError, StreamTerminatedError, DecodeError) as error:
            cause = str(error)
        if last_cause != (last_cause := cause):
            log.error("No rules from the xDS server at %s: %s", format_address(xds.address), cause)
        await asyncio.sleep(xds.retry_interval)


async def _receive_updates(
    channel: Channel, xds: XdsSettings, settings: RuleSettings, reload_rules: RuleReloader
) -> None:
    request = DiscoveryRequest(node={"id": xds.node_id, "metadata": xds.node_metadata}, type_url=TYPE_URL)
    method = StreamStreamMethod(channel, STREAM_RESOURCES, DiscoveryRequest, DiscoveryResponse)
    async with method.open(metadata=xds.headers) as stream:
        await stream.send_message(request)
        async for response in stream:
            request.response_nonce = response.nonce
            request.ClearField("error_detail")
            if error := await reload_rules(partial(_parse_resources, response, settings)):
                request.error_detail.code, request.error_detail.message = INVALID_ARGUMENT, error
            else:
                request.version_info = response.version_info
            await stream.send_message(request)
        await stream.end()


def _parse_resources(response: DiscoveryResponse, settings: RuleSettings) -> RuleSet:
    domains = []
    for index, resource in enumerate(response.resources):
        try:
            if resource.type_url != TYPE_URL:
                raise DecodeError(f"its type is {resource.type_url}")
            config = RateLimitConfig.FromString(resource.value)
            document = convert_xds_config(MessageToDict(config), f"xDS resource {config.name or index}")
        except (DecodeError, ValueError) as error:
            raise InputError(f"xDS resource {index}", f"is not a RateLimitConfig: {error}") from None
        domains.append(parse_domain(document, settings.calendar_months))
    return RuleSet(domains, settings.merge_domains)
