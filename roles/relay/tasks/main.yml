- name: Install the relay
  ansible.builtin.include_role: {name: ratelab, tasks_from: install}
  vars:
    ratelab_archives: "{{ __relay_program.outdated }}"
  when: __relay_program.outdated | length > 0

- name: Configure
  ansible.builtin.import_tasks: configure.yml
