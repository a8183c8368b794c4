description: A short and a long window on one client, where a rejection by either uses neither
rules:
  domain: api
  descriptors:
    - key: client
      rate_limit:
        windows:
          burst: {unit: second, requests_per_unit: 5}
          sustained: {unit: minute, requests_per_unit: 15}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  rate: 20/s
  duration: 5s
  mix:
    client: {headers: {x-client: "c{client}"}}
expect:
  allowed: 15  # had the burst's rejections counted in the minute, this would be 5 to 10
  reasons:
    "global: burst": {min: 1}
    "global: sustained": {min: 1}
