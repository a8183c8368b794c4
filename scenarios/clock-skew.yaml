description: One limiter's clock is ahead, so it opens each window while the other still rejects
lab:
  limiters: 2
  clock_ahead: {ratelimit-2: 300ms}
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit: {unit: second, requests_per_unit: 10}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  rate: 200/s
  duration: 5s
  before_edge: 0s
  mix:
    client: {headers: {x-client: "c{client}"}}
expect:
  allowed: {min: 51}  # five windows allow 50
  figures:
    admitted_early: {min: 30}
