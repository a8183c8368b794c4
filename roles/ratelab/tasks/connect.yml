- name: Share each SSH connection with the ratelab command
  ansible.builtin.set_fact:
    # ssh uses the first value of an option. Without -C, it does not compress the archives again.
    ansible_ssh_args: >- # noqa: var-naming[no-role-prefix]
      -o ControlMaster=auto -o ControlPersist=300 -o 'ControlPath="{{ __ratelab_socket }}"'
      {{ lookup('config', 'ssh_args', plugin_type='connection', plugin_name='ssh') | regex_replace('^-C ', '') }}
      -o ServerAliveInterval=10
    __ratelab_control_socket: "{{ __ratelab_socket }}"
  vars:
    __ratelab_socket: "{{ ratelab_sockets }}/{{ groups.all.index(inventory_hostname) }}"
