argument_specs:
  main:
    short_description: Run the API behind the proxies
    options:
      echo_port: {type: int, description: Of the default instance.}
      echo_instances:
        description: Each has a name, an address and ports.http.
        type: list
        elements: dict
      echo_capacity: {type: float, description: The requests a second that each serves. The rest queue.}
