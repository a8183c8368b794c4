- name: Install Envoy
  ansible.builtin.include_role: {name: ratelab, tasks_from: install}
  vars:
    ratelab_archives: "{{ __envoy_program.outdated }}"
  when: __envoy_program.outdated | length > 0

- name: Configure
  ansible.builtin.import_tasks: configure.yml
