description: A burst on each side of a window boundary gets twice the limit from a fixed window, but not from a sliding log
lab:
  timeout: 3s  # longer than the leaky bucket's queue
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit: {window: 4s, requests_per_unit: 10}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  rate: 10/s
  burst: 10
  requests: 20
  before_edge: 500ms
  mix:
    client: {headers: {x-client: "c{client}"}}
variants:
  fixed-window:
    expect.allowed: 20
  sliding-log:
    rules.descriptors.0.rate_limit.algorithm: sliding_log
    expect.allowed: 10
  sliding-window:
    rules.descriptors.0.rate_limit.algorithm: sliding_window
    expect.allowed: {min: 11, max: 12}
  token-bucket:
    rules.descriptors.0.rate_limit.algorithm: token_bucket
    expect.allowed: {min: 11, max: 13}
  leaky-bucket:
    rules.descriptors.0.rate_limit.algorithm: leaky_bucket
    rules.descriptors.0.rate_limit.max_delay: 2s
    expect.allowed: {min: 7, max: 9}
