description: Two Envoys share one counter but not their local buckets, and a stopped limiter makes them fail open
steps: true
rules:
  domain: edge
  descriptors:
    - key: plan
      value: free
      rate_limit: {unit: hour, requests_per_unit: 3}
    - key: plan
      value: pro
      rate_limit: {unit: hour, requests_per_unit: 100}
routes:
  - prefix: /local
    token_bucket: {max_tokens: 2, tokens_per_fill: 2, fill_interval: 60s}
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-plan, descriptor_key: plan}
traffic:
  rate: 1000/s
  duration: 12s
  mix:
    free: {weight: 5, headers: {x-plan: free}}
    pro: {weight: 4, headers: {x-plan: pro}}
    local: {weight: 1, path: /local}
faults:
  - {stop: ratelimit, at: 4s, for: 3s}
expect:
  classes:
    free: {allowed: 3}
    pro: {allowed: 100}
