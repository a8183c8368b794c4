"""An Envoy config and rules for tests on recorded traffic."""

from pathlib import Path

RULES = """\
domain: api
descriptors:
  - key: plan
    value: free
    descriptors:
      - {key: user, rate_limit: {unit: minute, requests_per_unit: 3}}
  - {key: remote_address, rate_limit: {unit: day, requests_per_unit: 10}}
"""
CONFIG = """\
static_resources:
  listeners:
    - name: edge
      address: {socket_address: {address: 127.0.0.1, port_value: 8080}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: edge
                use_remote_address: true
                normalize_path: true
                access_log:
                  - name: stdout
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        text_format_source:
                          inline_string: "%START_TIME% %DOWNSTREAM_REMOTE_ADDRESS% %REQ(:METHOD)% %REQ(:PATH)% %REQ(X-PLAN)% %REQ(X-USER)%\\n"
                http_filters:
                  - name: limit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      rate_limit_service: {grpc_service: {envoy_grpc: {cluster_name: limiter}}, transport_api_version: V3}
                  - name: router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
                route_config:
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      routes:
                        - {match: {path: /health}, route: {cluster: api}}
                        - match: {prefix: /search}
                          route: {cluster: api}
                          typed_per_filter_config:
                            limit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits: [{actions: [{remote_address: {}}], hits_addend: {number: 2}}]
                        - match: {prefix: /}
                          route:
                            cluster: api
                            rate_limits:
                              - actions:
                                  - request_headers: {header_name: x-plan, descriptor_key: plan}
                                  - request_headers: {header_name: x-user, descriptor_key: user}
  clusters:
    - {name: api, connect_timeout: 1s}
    - {name: limiter, connect_timeout: 1s, http2_protocol_options: {}}
"""  # noqa: E501
LINE_FORMAT = "{iso} {address}:5123 {method} {path} {plan} {user}"
"""That of CONFIG, for `access_logs.write_log`."""


def write_setup(directory: Path, rules: str = RULES, config: str = CONFIG) -> tuple[Path, Path]:
    (rules_path := directory / "rules.yaml").write_text(rules)
    (config_path := directory / "envoy.yaml").write_text(config)
    return rules_path, config_path
