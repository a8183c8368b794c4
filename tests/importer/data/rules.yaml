domain: shop
descriptors:
  - key: plan
    value: free
    rate_limit: {unit: hour, requests_per_unit: 3}
  - key: plan
    value: partner
    rate_limit: {unit: second, requests_per_unit: 50000}
  - key: generic_key
    value: login
    descriptors:
      - key: remote_address
        rate_limit: {unit: hour, requests_per_unit: 5}
  - key: api_key
    rate_limit: {unit: hour, requests_per_unit: 40}
