- name: Check the host
  ratelab.stack.ratelab_preflight:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    ports: "{{ ratelab_needed_ports }}"
    address: "{{ ratelab_needed_address }}"
  vars:
    ansible_python_interpreter: "{{ ratelab_python }}"
