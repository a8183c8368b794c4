# Interpreter discovery costs a round trip, and may pick a broken shim.
ansible_python_interpreter: "{{ ratelab_python }}"
# Module arguments hold whole configs, which do not belong in the host's journal.
ansible_no_target_syslog: true
