envoy_listener_port: 10083
envoy_admin_port: 9983
envoy_limiters: [{address: 127.0.0.1, port: 8181}]
envoy_apis: [{address: 127.0.0.1, port: 8092}]
envoy_instances:
  - name: envoy-a
    address: 127.0.0.1
    ports: {listener: "{{ envoy_listener_port }}", admin: "{{ envoy_admin_port }}"}
    base_id: 21
    limiters: "{{ envoy_limiters }}"
    apis: "{{ envoy_apis }}"
envoy_routes:
  - {match: {prefix: /}, route: {cluster: echo}}
envoy_domain: edge
envoy_timeout: 0.25s
envoy_failure_mode_deny: false
envoy_status_on_error: 503
envoy_limiter_cluster: null
envoy_retry_policy: null
envoy_concurrency: 1
envoy_binary: ""
envoy_binary_on_host: false
