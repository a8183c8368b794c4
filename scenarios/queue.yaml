description: A leaky bucket turns a burst into an even flow, and rejects only requests that would wait too long
lab:
  timeout: 3s  # a request is queued within this
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit: {algorithm: leaky_bucket, unit: second, requests_per_unit: 20, max_delay: 2s}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  rate: 60/s
  burst: 60
  requests: 60
  mix:
    client: {headers: {x-client: "c{client}"}}
expect:
  allowed: {min: 41, max: 45}  # one at once, 40 in the queue, and those that arrived as it drained
  p99: {min: 1900ms, max: 2500ms}
  figures:
    api_peak_rate: {max: 60}  # measured over tenths of a second; the burst alone would be 600
