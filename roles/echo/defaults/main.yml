echo_port: 8092
echo_instances:
  - {name: echo, address: 127.0.0.1, ports: {http: "{{ echo_port }}"}}
echo_capacity: null
