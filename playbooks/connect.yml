- name: Configure SSH for the ratelab command
  hosts: "{{ groups | intersect(['labs', 'redis', 'ratelimit', 'echo', 'envoy', 'load']) | sort }}"
  gather_facts: false
  tasks:
    - name: Connect
      ansible.builtin.import_role: {name: ratelab, tasks_from: connect}
