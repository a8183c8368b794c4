__redis_program: >-
  {{ lookup('ratelab.stack.program', redis_server,
            binary=redis_binary, on_host=redis_binary_on_host, needed=redis_instances | length > 0) }}
__redis_secret_files:
  .ratelab/secrets/redis.env: >-
    {{ lookup('template', ratelab_templates ~ '/secret.env.j2', template_vars={'password': redis_password}) }}
__redis_scripts:
  redis-cli: >-
    {{ lookup('template', ratelab_templates ~ '/launcher.sh.j2',
              template_vars={'command': [__redis_program.command[0] | dirname ~ '/redis-cli']}) }}
