__envoy_program: >-
  {{ lookup('ratelab.stack.program', 'envoy',
            binary=envoy_binary, on_host=envoy_binary_on_host, needed=envoy_instances | length > 0) }}
