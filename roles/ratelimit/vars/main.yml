__ratelimit_program: >-
  {{ lookup('ratelab.stack.program', 'ratelimit' if ratelimit_binary else 'services',
            binary=ratelimit_binary, on_host=ratelimit_binary_on_host, needed=ratelimit_instances | length > 0) }}
__ratelimit_rules: "{{ lookup('ratelab.stack.rules', ratelimit_rules) }}"
__ratelimit_secret_files:
  .ratelab/secrets/ratelimit.env: >-
    {{ lookup('template', ratelab_templates ~ '/secret.env.j2', template_vars={'password': ratelimit_redis_password}) }}
