# Maps a host's plan to the variables of the roles. Ansible would parse a vars_files entry again for every task.
plan: "{{ __ratelab_plans[inventory_hostname] | from_json }}"
password: "{{ ratelab_redis_password | default(plan.password_file and lookup('file', plan.password_file)) }}"

ratelab_needed_ports: "{{ plan.ports }}"
ratelab_needed_address: "{{ plan.address }}"

firewall_ports: "{{ plan.firewall }}"

relay_instances: "{{ plan.relays }}"

redis_instances: "{{ plan.redis }}"
redis_server: "{{ plan.settings.redis.server }}"
redis_password: "{{ password }}"
redis_maxmemory: "{{ plan.settings.redis.maxmemory }}"

ratelimit_instances: "{{ plan.limiters }}"
ratelimit_redis_password: "{{ password }}"
ratelimit_rules: "{{ plan.rules }}"
ratelimit_store: "{{ plan.settings.store }}"
ratelimit_fallback: "{{ plan.settings.fallback }}"
ratelimit_memory_entries: "{{ plan.settings.memory_entries }}"
ratelimit_key_prefix: "{{ plan.settings.key_prefix }}"
ratelimit_connect_timeout: "{{ plan.settings.redis.connect_timeout }}"
ratelimit_command_timeout: "{{ plan.settings.redis.command_timeout }}"
ratelimit_max_in_flight: "{{ plan.settings.redis.max_in_flight }}"
ratelimit_environment: "{{ plan.settings.limiter_env }}"

echo_instances: "{{ plan.apis }}"
echo_capacity: "{{ plan.api_capacity }}"

envoy_instances: "{{ plan.proxies }}"
envoy_routes: "{{ plan.routes }}"
envoy_domain: "{{ plan.domain }}"
envoy_limiter_cluster: "{{ plan.settings.limiter_cluster }}"
envoy_retry_policy: "{{ plan.settings.retry_policy }}"
envoy_timeout: "{{ plan.settings.timeout }}"
envoy_failure_mode_deny: "{{ plan.settings.on_failure == 'closed' }}"
envoy_status_on_error: "{{ plan.settings.status_on_error }}"
