- name: Start the agents
  hosts: "{{ groups | intersect(['labs', 'redis', 'ratelimit', 'echo', 'envoy', 'load']) | sort }}"
  become: true
  gather_facts: false
  vars_files: [vars/connection.yml]
  tasks:
    - name: Attach
      ansible.builtin.import_role: {name: ratelab, tasks_from: attach}
