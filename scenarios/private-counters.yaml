description: Two limiters each count in their own memory, so a limit of 10 admits about 20
lab:
  limiters: 2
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
  allowed: {min: 18, max: 20}
  checks: {shared_limit: fail}
