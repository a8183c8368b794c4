description: Two limiters count in one Redis, so a limit of 10 admits exactly 10
lab:
  limiters: 2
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
