ratelimit_grpc_port: 8181
ratelimit_http_port: 8180
ratelimit_debug_port: 6070
ratelimit_metrics_port: 8182
ratelimit_redis: [{address: 127.0.0.1, port: 6379}]
ratelimit_instances:
  - name: ratelimit
    address: 127.0.0.1
    ports:
      grpc: "{{ ratelimit_grpc_port }}"
      http: "{{ ratelimit_http_port }}"
      debug: "{{ ratelimit_debug_port }}"
      metrics: "{{ ratelimit_metrics_port }}"
    redis: "{{ ratelimit_redis }}"
ratelimit_redis_password: ""
ratelimit_rules: []
ratelimit_binary: ""
ratelimit_binary_on_host: false
ratelimit_store: redis
ratelimit_fallback: false
ratelimit_memory_entries: null
ratelimit_key_prefix: ""
ratelimit_connect_timeout: null
ratelimit_command_timeout: null
ratelimit_max_in_flight: null
ratelimit_environment: {}
