description: A bucket of 10 tokens, refilled by one a second, admits a burst and then a trickle
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit: {algorithm: token_bucket, unit: second, requests_per_unit: 1, burst: 10}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  rate: 4/s
  requests: 40
  mix:
    client: {headers: {x-client: "c{client}"}}
expect:
  allowed: {min: 19, max: 20}
