description: The primary Redis is killed, and Sentinels promote its replica with no limiter restarted
lab:
  redis: {replicas: 1}
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: hour, requests_per_unit: 1500}
routes:
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 500/s
  duration: 12s
  mix:
    everyone: {}
faults:
  - {kill: redis, at: 2s}
expect:
  failed_open: {min: 1, max: 4000}
  limited: {min: 1}  # only the promoted replica can reject: the primary died with quota left
