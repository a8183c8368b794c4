# For the ratelab command. Passed as separate playbooks, the later ones would not run once any host had failed.
- name: Connect
  ansible.builtin.import_playbook: connect.yml

- name: Build
  ansible.builtin.import_playbook: site.yml

- name: Attach
  ansible.builtin.import_playbook: agent.yml
