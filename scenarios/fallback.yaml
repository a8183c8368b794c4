description: With Redis stopped, each limiter enforces the rule alone until its memory is full
lab:
  limiters: 2
  fallback: true
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit: {unit: minute, requests_per_unit: 10}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  requests: 30
  mix:
    client: {headers: {x-client: "c{client}"}}
faults:
  - {stop: redis}
variants:
  one-client:
    expect:
      allowed: {min: 18, max: 20}
      figures: {decided_by_fallback: 30}
  past-capacity:
    lab.memory_entries: 5
    traffic.mix.client.clients: 30
    expect:
      allowed: 10
      failed_open: 20
