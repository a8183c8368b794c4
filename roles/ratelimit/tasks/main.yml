- name: Install the rate limit service
  ansible.builtin.include_role: {name: ratelab, tasks_from: install}
  vars:
    ratelab_archives: "{{ __ratelimit_program.outdated }}"
  when: __ratelimit_program.outdated | length > 0

- name: Configure
  ansible.builtin.import_tasks: configure.yml
