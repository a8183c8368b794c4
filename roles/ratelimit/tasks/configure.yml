- name: Check the rules, and configure and start the rate limit service
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    role: ratelimit
    services: "{{ lookup('template', 'services.yml.j2') | from_yaml or [] }}"
    rule_files: "{{ __ratelimit_rules.files }}"
    password: "{{ ratelimit_redis_password }}"
    secret_files: "{{ __ratelimit_secret_files if ratelimit_redis_password else {} }}"
  when: ratelimit_instances | length > 0 or 'ratelimit' in ansible_facts.ratelab_host.roles
