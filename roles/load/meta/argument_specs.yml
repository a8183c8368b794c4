argument_specs:
  main:
    short_description: Install Locust, the load workers and the bundled locustfiles. Starts no service
    options: {}
