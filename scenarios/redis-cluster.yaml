description: One of three shards is frozen. Its counters fail open, and the others are still held to their limit
lab:
  redis: {shards: 3}
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit: {unit: hour, requests_per_unit: 20}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  rate: 500/s
  duration: 8s
  mix:
    client: {clients: 60, headers: {x-client: "c{client}"}}
faults:
  - {freeze: shard-2, at: 1s, for: 1500ms}
  - {reshard: redis, at: 4s}
expect:
  failed_open: {min: 50, max: 500}  # of the 750 requests during the freeze
