description: The live page's default lab, with a global limit for each client of each plan
lab:
  limiters: 2
  relays: true
rules:
  domain: edge
  descriptors:
    - key: plan
      value: free
      descriptors:
        - key: client
          rate_limit: {unit: minute, requests_per_unit: 10}
    - key: plan
      value: pro
      descriptors:
        - key: client
          rate_limit: {unit: second, requests_per_unit: 100}
routes:
  - prefix: /local
    token_bucket: {max_tokens: 2, tokens_per_fill: 2, fill_interval: 60s}
  - prefix: /
    rate_limits:
      - actions:
          - request_headers: {header_name: x-plan, descriptor_key: plan}
          - request_headers: {header_name: x-client, descriptor_key: client}
traffic:
  requests: 30
  mix:
    free: {weight: 5, headers: {x-plan: free, x-client: "c{client}"}}
    pro: {weight: 4, headers: {x-plan: pro, x-client: "c{client}"}}
    local: {weight: 1, path: /local}
