argument_specs:
  main:
    short_description: Run Redis without persistence, alone, with replicas and Sentinels, or as a cluster
    options:
      redis_port:
        description: Of the default instance.
        type: int
      redis_instances:
        description:
          - Each has a name, a kind (redis or sentinel), an address and ports.redis.
          - In a replicated group each also has announce, primary, replicas and sentinels, which hold the name,
            address and port by which others reach a member.
          - In a cluster each also has ports.bus, announce and nodes. A node has a name, an address, a port, a bus_port,
            an epoch, and either slots or the name of its primary.
          - Each may have a maxmemory_policy.
        type: list
        elements: dict
      redis_server:
        description: Which pinned build to run.
        choices: [redis, valkey]
      redis_binary:
        description: The path of a Redis or Valkey server, or one for each of x86_64 and aarch64. Empty for the pinned build.
        type: raw
      redis_binary_on_host:
        description: Whether that path is on the host and not on the controller.
        type: bool
      redis_password:
        description: With no space, quote or colon. Empty for none.
        type: str
      redis_maxmemory:
        description: As in 2mb. A full Redis evicts the keys that were used least recently.
        type: str
      redis_sentinel_down_after_ms:
        description: How long the primary may be unresponsive before the Sentinels fail over.
        type: int
      redis_cluster_node_timeout_ms:
        description: How long a primary of a cluster may be unresponsive before its replica takes over.
        type: int
      redis_extra_config:
        description: Added to the end of each Redis config.
        type: str
