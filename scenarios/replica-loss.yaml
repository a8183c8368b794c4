description: One of two limiters is killed under load. The limit holds, and what leaks is counted
lab:
  limiters: 2
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: second, requests_per_unit: 100}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 1000/s
  duration: 8s
  mix:
    everyone: {}
faults:
  - {kill: ratelimit-2, at: 2s, for: 3s}
expect:
  limited: {min: 4000}
  recovery: 1s
