description: Two domains on one service, each with its own quota
rules:
  - domain: messaging
    descriptors:
      - key: message_type
        value: marketing
        rate_limit: {unit: day, requests_per_unit: 5}
  - domain: auth
    descriptors:
      - key: auth_type
        value: login
        rate_limit: {unit: minute, requests_per_unit: 5}
routes:
  - prefix: /messages
    domain: messaging
    rate_limits:
      - actions:
          - request_headers: {header_name: x-message-type, descriptor_key: message_type}
  - prefix: /login
    domain: auth
    rate_limits:
      - actions:
          - generic_key: {descriptor_key: auth_type, descriptor_value: login}
traffic:
  requests: 30
  mix:
    marketing: {method: POST, path: /messages, headers: {x-message-type: marketing}}
    login: {method: POST, path: /login}
expect:
  classes:
    marketing: {allowed: 5, limited: 10}
    login: {allowed: 5, limited: 10}
