description: Redis is stopped and the proxies fail open, so all 30 requests are admitted uncounted
lab:
  on_failure: open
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
expect:
  failed_open: 30
