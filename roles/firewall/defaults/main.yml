firewall_ports: []
