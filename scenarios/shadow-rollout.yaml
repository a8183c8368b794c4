description: A rule counts its rejections in shadow, and is then activated under load without losing a request
lab:
  limiters: 2
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: &limit {unit: second, requests_per_unit: 100}
      shadow_mode: true
routes:
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 400/s
  duration: 7s
  mix:
    everyone: {}
activate:
  at: 3s
  rules:
    domain: api
    descriptors:
      - {key: generic_key, value: all, rate_limit: *limit}
expect:
  limited: {min: 300}
  failed_open: 0
  error: 0
  figures:
    would_refuse: {min: 700}
    limiter_errors: 0
