redis_port: 6379
redis_instances:
  - {name: redis, kind: redis, address: 127.0.0.1, ports: {redis: "{{ redis_port }}"}}
redis_server: redis
redis_binary: ""
redis_binary_on_host: false
redis_password: ""
redis_maxmemory: null
redis_sentinel_down_after_ms: 1000
redis_cluster_node_timeout_ms: 2000
redis_extra_config: ""
