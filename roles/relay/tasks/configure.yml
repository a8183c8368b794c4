- name: Start the relays, with no delay
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    role: relay
    services: "{{ lookup('template', 'services.yml.j2') | from_yaml or [] }}"
  when: relay_instances | length > 0 or 'relay' in ansible_facts.ratelab_host.roles
