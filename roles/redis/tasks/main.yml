- name: Install Redis
  ansible.builtin.include_role: {name: ratelab, tasks_from: install}
  vars:
    ratelab_archives: "{{ __redis_program.outdated }}"
  when: __redis_program.outdated | length > 0

- name: Configure
  ansible.builtin.import_tasks: configure.yml
