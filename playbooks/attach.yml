# For the ratelab command.
- name: Check the groups
  ansible.builtin.import_playbook: plan.yml
  vars: {ratelab_groups_only: true}

- name: Connect
  ansible.builtin.import_playbook: connect.yml

- name: Attach
  ansible.builtin.import_playbook: agent.yml
