argument_specs:
  main:
    short_description: Restrict ports with a separate nftables table, which leaves all other rules unchanged
    options:
      firewall_ports:
        description: Each has a name, a port, and in sources the IPv4 addresses or networks that may reach it.
        type: list
        elements: dict
