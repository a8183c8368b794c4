argument_specs:
  main:
    short_description: Run the bundled rate limit service, or envoyproxy/ratelimit
    options:
      ratelimit_grpc_port: {type: int, description: Of the default instance.}
      ratelimit_http_port: {type: int, description: Of the default instance.}
      ratelimit_debug_port: {type: int, description: Of the default instance.}
      ratelimit_metrics_port: {type: int, description: Of the default instance.}
      ratelimit_redis:
        description: The address and port of the default instance's Redis.
        type: list
        elements: dict
      ratelimit_instances:
        description:
          - Each has a name, an address for gRPC, ports (grpc first, http, debug, metrics) and redis.
          - With sentinel true, redis lists Sentinels. clock_ahead advances its clock by that many seconds.
          - With cluster true, redis lists nodes of a Redis Cluster.
          - per_second_redis, a list like redis, names a second Redis for the limits whose unit is second.
        type: list
        elements: dict
      ratelimit_redis_password: {type: str, description: Empty for none.}
      ratelimit_rules:
        description: One item for each domain, as a mapping or as the text of a rule file.
        type: list
      ratelimit_binary:
        description: The path of envoyproxy/ratelimit, or one for each of x86_64 and aarch64. Empty for the bundled one.
        type: raw
      ratelimit_binary_on_host: {type: bool, description: Whether that path is on the host and not on the controller.}
      ratelimit_store: {choices: [redis, memory], description: The counter store.}
      ratelimit_fallback: {type: bool, description: Count in memory while Redis is unreachable.}
      ratelimit_memory_entries: {type: int, description: How many counters memory holds.}
      ratelimit_key_prefix: {type: str, description: The prefix of every Redis key.}
      ratelimit_connect_timeout: {type: str, description: For connecting to Redis. As in 500ms.}
      ratelimit_command_timeout: {type: str, description: For a response from Redis. As in 100ms.}
      ratelimit_max_in_flight: {type: int, description: How many requests may wait for Redis.}
      ratelimit_environment: {type: dict, description: Further environment variables.}
