argument_specs:
  main:
    short_description: Run Envoys with a local and a global rate limit filter
    options:
      envoy_listener_port: {type: int, description: Of the default instance.}
      envoy_admin_port: {type: int, description: Of the default instance.}
      envoy_limiters:
        description: The address and gRPC port of each limiter, for the default instance.
        type: list
        elements: dict
      envoy_apis:
        description: The address and port of each API server, for the default instance.
        type: list
        elements: dict
      envoy_instances:
        description: Each has a name, an address for its listener, ports (listener first, admin), base_id, limiters and apis.
        type: list
        elements: dict
      envoy_routes:
        description: Whole Envoy routes. The API's cluster is named echo.
        type: list
        elements: dict
      envoy_domain: {type: str, description: Of the routes that name none.}
      envoy_timeout: {type: str, description: The rate limit filter's timeout. As in 0.25s.}
      envoy_failure_mode_deny: {type: bool, description: Reject requests when the limiter fails.}
      envoy_status_on_error: {type: int, description: The status of such a rejection.}
      envoy_limiter_cluster: {description: "Fields of the limiters' cluster, as in lab.limiter_cluster.", type: dict}
      envoy_retry_policy: {description: The retry policy for calls to a limiter., type: dict}
      envoy_concurrency: {type: int, description: Worker threads in each proxy.}
      envoy_binary:
        description: The path of an Envoy, or one for each of x86_64 and aarch64. Empty for the official build.
        type: raw
      envoy_binary_on_host: {type: bool, description: Whether that path is on the host and not on the controller.}
