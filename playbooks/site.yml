- name: Plan
  ansible.builtin.import_playbook: plan.yml

- name: Build the labs
  hosts: "{{ groups | intersect(['labs', 'redis', 'ratelimit', 'echo', 'envoy', 'load']) | sort }}"
  serial: "{{ ratelab_serial | default(0) }}"
  become: true
  gather_facts: false
  vars_files: [vars/connection.yml]
  roles: [ratelab]
  tasks:
    - name: Role variables
      ansible.builtin.import_role: {name: plan, public: true}
    # One upload for all roles. Each role then needs only its configure.yml, since the plan has validated its variables.
    - name: Install the programs
      ansible.builtin.include_role: {name: ratelab, tasks_from: install}
      vars:
        ratelab_archives: >-
          {{ ([__relay_program, __redis_program, __ratelimit_program, __echo_program, __envoy_program]
              + ([__load_program] if plan.is_load_host else []))
             | map(attribute='outdated') | flatten | unique }}
      when: ratelab_archives | length > 0
    - name: Firewall
      ansible.builtin.include_role: {name: firewall}
      when: firewall_ports | length > 0
    - name: Relays
      ansible.builtin.import_role: {name: relay, tasks_from: configure}
    - name: Redis
      ansible.builtin.import_role: {name: redis, tasks_from: configure}
    - name: Rate limit service
      ansible.builtin.import_role: {name: ratelimit, tasks_from: configure}
    - name: Echo API
      ansible.builtin.import_role: {name: echo, tasks_from: configure}
    - name: Proxies
      ansible.builtin.import_role: {name: envoy, tasks_from: configure}
    - name: Remove the firewall, now that all services are on loopback
      ansible.builtin.include_role: {name: firewall}
      when: firewall_ports | length == 0 and 'firewall' in ansible_facts.ratelab_host.roles
    - name: Load workers
      ansible.builtin.import_role: {name: load, tasks_from: configure}
      when: plan.is_load_host and ratelab_manager == 'systemd'
    - name: Verification
      ansible.builtin.import_role: {name: ratelab, tasks_from: confirm}
