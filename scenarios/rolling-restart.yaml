description: A deploy restarts one limiter after another. Only behind health checks does it lose no decision
lab:
  limiters: 2
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: second, requests_per_unit: 100}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 500/s
  duration: 7s
  mix:
    everyone: {}
faults:
  - {restart: ratelimit, rolling: true, at: 1s}
variants:
  plain:
    expect.failed_open: {min: 1}
  health-checks:
    lab.limiter_cluster.health_checks:
      - grpc_health_check: {}
        interval: 0.25s
        no_traffic_interval: 0.25s
        timeout: 0.25s
        unhealthy_threshold: 1
        healthy_threshold: 1
    expect.failed_open: 0
