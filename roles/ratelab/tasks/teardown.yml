- name: Remove the lab
  ratelab.stack.ratelab_teardown:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
