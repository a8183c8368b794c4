__relay_program: "{{ lookup('ratelab.stack.program', 'services', needed=relay_instances | length > 0) }}"
