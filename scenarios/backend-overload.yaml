description: An API that serves 500 a second is offered 2,000. Its latency collapses, unless a global limit shields it
lab:
  api_capacity: 500/s
rules:
  domain: api
  descriptors:
    - key: generic_key
      value: all
      rate_limit: {unit: second, requests_per_unit: 300}
routes:
  - prefix: /
traffic:
  rate: 2000/s
  duration: 3s
  before_edge: 0s
  timeout: 15s
  mix:
    everyone: {}
variants:
  no-limit:
    expect.p99: {min: 5s}
    expect.figures.api_peak_rate: {min: 1000}
  global-limit:
    routes.0.rate_limits: [{actions: [{generic_key: {descriptor_value: all}}]}]
    expect.p99: 1s  # a fixed window admits its 300 in a burst, which the API drains before the next
