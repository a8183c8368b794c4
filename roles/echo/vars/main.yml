__echo_program: "{{ lookup('ratelab.stack.program', 'services', needed=echo_instances | length > 0) }}"
