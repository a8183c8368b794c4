- name: Configure and start Redis
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    role: redis
    services: "{{ lookup('template', 'services.yml.j2') | from_yaml or [] }}"
    password: "{{ redis_password }}"
    secret_files: "{{ __redis_secret_files if redis_password else {} }}"
    scripts: "{{ __redis_scripts if redis_instances and not redis_binary else {} }}"
  when: redis_instances | length > 0 or 'redis' in ansible_facts.ratelab_host.roles
