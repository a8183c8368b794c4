- name: Validate, configure and start the proxies
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    role: envoy
    services: "{{ lookup('template', 'services.yml.j2') | from_yaml or [] }}"
  when: envoy_instances | length > 0 or 'envoy' in ansible_facts.ratelab_host.roles
