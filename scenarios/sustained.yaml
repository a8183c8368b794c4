description: Per-second limits under a minute of heavy mixed load, with each fault type in turn
lab:
  limiters: 2
rules:
  domain: edge
  descriptors:
    - key: plan
      value: free
      descriptors:
        - key: user
          rate_limit: {unit: second, requests_per_unit: 5}
    - key: plan
      value: pro
      descriptors:
        - key: user
          rate_limit: {unit: second, requests_per_unit: 50}
routes:
  - prefix: /local
    token_bucket: {max_tokens: 50, tokens_per_fill: 50, fill_interval: 1s}
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-plan, descriptor_key: plan}
          - request_headers: {header_name: x-user, descriptor_key: user}
traffic:
  rate: 2000/s
  duration: 60s
  arrivals: poisson
  mix:
    free: {weight: 5, clients: 200, distribution: zipf, headers: {x-plan: free, x-user: "f{client}"}}
    pro: {weight: 4, clients: 10, headers: {x-plan: pro, x-user: "p{client}"}}
    local: {weight: 1, path: /local}
faults:
  - {kill: redis, at: 4s, for: 3s}
  - {freeze: redis, at: 15s, for: 2s}
  - {slow: redis, by: 50ms, at: 21s, for: 2s}
  - {stop: ratelimit, at: 27s, for: 2s}
  - {freeze: ratelimit-2, at: 34s, for: 2s}
  - {slow: ratelimit, by: 300ms, at: 40s, for: 2s}
  - {kill: envoy-a, at: 46s, for: 2s}
  - {stop: echo, at: 53s, for: 2s}
