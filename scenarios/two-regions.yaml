description: A Redis in each region grants twice the quota, and one far Redis for both adds latency instead
lab:
  proxies: 2
  limiters: 2
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: hour, requests_per_unit: 100}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 100/s
  duration: 4s
  mix:
    everyone: {}
variants:
  redis-in-each:
    lab.regions: 2
    expect: {allowed: 200, p50: 40ms}
  one-far-redis:
    faults: [{slow: redis, by: 40ms}]
    expect: {allowed: 100, p50: {min: 40ms}}
