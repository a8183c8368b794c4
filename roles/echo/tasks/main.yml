- name: Install the echo API
  ansible.builtin.include_role: {name: ratelab, tasks_from: install}
  vars:
    ratelab_archives: "{{ __echo_program.outdated }}"
  when: __echo_program.outdated | length > 0

- name: Configure
  ansible.builtin.import_tasks: configure.yml
