- name: Plan
  ansible.builtin.import_playbook: plan.yml

- name: Deploy the rules of the scenario to running labs
  hosts: "{{ groups | intersect(['labs', 'redis', 'ratelimit', 'echo', 'envoy', 'load']) | sort }}"
  serial: "{{ ratelab_serial | default(0) }}"
  become: true
  gather_facts: false
  vars_files: [vars/connection.yml]
  tasks:
    - name: Role variables
      ansible.builtin.import_role: {name: plan, public: true}
    - name: Rate limit service
      ansible.builtin.import_role: {name: ratelimit}
    - name: Verification
      ansible.builtin.import_role: {name: ratelab, tasks_from: confirm}
