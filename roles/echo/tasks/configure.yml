- name: Start the echo API
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    role: echo
    services: "{{ lookup('template', 'services.yml.j2') | from_yaml or [] }}"
  when: echo_instances | length > 0 or 'echo' in ansible_facts.ratelab_host.roles
