description: A local limit in front of the global one keeps a flood away from the rate limit service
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
  rate: 2000/s
  duration: 4s
  mix:
    everyone: {}
variants:
  global-only:
    expect.figures.limiter_calls: {min: 8000}
  local-then-global:
    routes.0.token_bucket: {max_tokens: 100, tokens_per_fill: 100, fill_interval: 1s}
    expect.figures.limiter_calls: {max: 1100}  # two proxies, each with 100 and four seconds of refill
