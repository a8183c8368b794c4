description: Everyone behind one address shares its quota, unless the limit is keyed by identity
lab:
  limiters: 2
rules:
  domain: api
  descriptors:
    - key: remote_address
      rate_limit: {unit: minute, requests_per_unit: 100}
    - key: user
      rate_limit: {unit: minute, requests_per_unit: 100}
routes:
  - prefix: /api
    rate_limits:
      - actions:
          - remote_address: {}
  - prefix: /v2
    rate_limits:
      - actions:
          - request_headers: {header_name: x-user, descriptor_key: user}
traffic:
  requests: 150
  mix:
    office: {path: /api, headers: {x-forwarded-for: 203.0.113.7, x-user: "u{client}"}}
expect:
  allowed: 100
  limited: 50
variants:
  one-client: {}
  many-by-address:
    traffic.mix.office.clients: 30
  many-by-identity:
    traffic.mix.office.clients: 30
    traffic.mix.office.path: /v2
    expect: {allowed: 150, limited: 0}
