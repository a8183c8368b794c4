- name: Start the agent
  ratelab.stack.ratelab_agent:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    token: "{{ (ratelab_agent_secret ~ inventory_hostname) | hash('sha256') }}"
  register: __ratelab_started
  vars:
    ansible_python_interpreter: "{{ ratelab_python }}"

# The ratelab_events callback passes this fact to the ratelab command.
- name: Connect to the agent
  ansible.builtin.set_fact:
    __ratelab_access:
      agent: "{{ __ratelab_started.agent }}"
      index: "{{ ansible_play_hosts_all.index(inventory_hostname) }}"
      connection: "{{ ansible_connection | regex_replace('^ansible[.]\\w+[.]', '') }}"
      control_socket: "{{ __ratelab_control_socket }}"
