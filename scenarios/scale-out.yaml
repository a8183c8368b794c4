description: With more proxies, a local limit of 100 a second grows with them and a global one does not
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: second, requests_per_unit: 100}
routes:
  - prefix: /local
    token_bucket: {max_tokens: 20, tokens_per_fill: 100, fill_interval: 1s}
  - prefix: /
    rate_limits:
      - actions:
          - generic_key: {descriptor_value: all}
traffic:
  rate: 2000/s
  duration: 5s
  before_edge: 0s
  mix:
    local: {weight: 3, path: /local}
    global: {weight: 1}
expect:
  classes:
    global: {allowed: {min: 500, max: 550}}  # the last few may slip into a sixth window
variants:
  1-proxy:
    lab.proxies: 1
    expect.classes.local.allowed: {min: 450, max: 540}
  2-proxies:
    lab.proxies: 2
    expect.classes.local.allowed: {min: 900, max: 1080}
  3-proxies:
    lab.proxies: 3
    expect.classes.local.allowed: {min: 1350, max: 1620}
  10-proxies:
    lab.proxies: 10
    expect.classes.local.allowed: {min: 4500, max: 5400}
