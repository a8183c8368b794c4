- name: Check the groups
  ansible.builtin.import_playbook: plan.yml
  vars: {ratelab_groups_only: true}

- name: Remove the labs
  hosts: "{{ groups | intersect(['labs', 'redis', 'ratelimit', 'echo', 'envoy', 'load']) | sort }}"
  become: true
  gather_facts: false
  vars_files: [vars/connection.yml]
  tasks:
    - name: Teardown
      ansible.builtin.import_role: {name: ratelab, tasks_from: teardown}
