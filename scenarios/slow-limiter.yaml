description: A limiter slower than Envoy's default timeout makes Envoy fail open while every service is up
lab:
  timeout: 20ms
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: second, requests_per_unit: 10}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 100/s
  duration: 3s
  mix:
    everyone: {}
faults:
  - {slow: ratelimit, by: 50ms}
expect:
  failed_open: {min: 290}
