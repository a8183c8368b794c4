argument_specs:
  main:
    short_description: Run relays that can slow, partition and reset the links to the services behind them
    options:
      relay_instances:
        description:
          - Each has a name, an address, a protocol (http2 or redis), and in `to` the service's port.
          - Its ports are relay, control, and one under the name of each client that a partition singles out.
        type: list
        elements: dict
