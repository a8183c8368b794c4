description: One limiter counts in its own memory, and admits 10 of 30 requests
lab:
  store: memory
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
expect:
  allowed: 10
  limited: 20
