- name: Install Locust and the load workers
  ansible.builtin.include_role: {name: ratelab, tasks_from: install}
  vars:
    ratelab_archives: "{{ __load_program.outdated }}"
  when: __load_program.outdated | length > 0

- name: Configure
  ansible.builtin.import_tasks: configure.yml
