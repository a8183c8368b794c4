description: The latency that a local and a global limit each add to the same traffic
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: second, requests_per_unit: 1000000}
routes:
  - prefix: /
traffic:
  rate: 500/s
  duration: 4s
  mix:
    everyone: {}
expect:
  limited: 0
variants:
  no-limit: {}
  local:
    routes.0.token_bucket: {max_tokens: 1000000, tokens_per_fill: 1000000, fill_interval: 1s}
  global:
    routes.0.rate_limits: [{actions: [{generic_key: {descriptor_value: all}}]}]
