format: 1
name: variants
description: ""
steps: false
lab:
  proxies: 3
  regions: 1
  on_failure: open
  status_on_error: 503
  timeout: 2s
  store: redis
  fallback: false
  key_prefix: ""
  limiter_env: {}
  clock_ahead: {}
  redis:
    replicas: 0
routes:
- prefix: /local
  case_sensitive: true
  headers: []
  query_parameters: []
  hosts: []
  rate_limits: []
  token_bucket:
    max_tokens: 2
    tokens_per_fill: 2
    fill_interval: 60s
  local_rate_limits: []
  descriptors: []
  max_dynamic_descriptors: 20
  always_consume_default_token_bucket: true
- prefix: /
  case_sensitive: true
  headers: []
  query_parameters: []
  hosts: []
  rate_limits:
  - actions:
    - request_headers:
        header_name: x-plan
        descriptor_key: plan
        skip_if_absent: false
  local_rate_limits: []
  descriptors: []
  max_dynamic_descriptors: 20
  always_consume_default_token_bucket: true
traffic:
  rate: 100/s
  duration: 2s
  arrivals: constant
  burst: 1
  spread: []
  timeout: 5s
  seed: 1
  mix:
    free:
      weight: 5.0
      method: GET
      path: /
      headers:
        x-plan: free
      body: ""
      clients: 1
      distribution: uniform
    pro:
      weight: 4.0
      method: GET
      path: /
      headers:
        x-plan: pro
      body: ""
      clients: 1
      distribution: uniform
    local:
      weight: 1.0
      method: GET
      path: /local
      headers: {}
      body: ""
      clients: 1
      distribution: uniform
faults: []
expect:
  classes: {}
  reasons: {}
  figures: {}
  checks: {}
rules:
- domain: edge
  descriptors:
  - key: plan
    value: free
    rate_limit:
      unit: hour
      requests_per_unit: 3
  - key: plan
    value: pro
    rate_limit:
      unit: hour
      requests_per_unit: 20
