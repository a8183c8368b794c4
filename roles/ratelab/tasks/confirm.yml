- name: Verify that each proxy rate limits
  ratelab.stack.ratelab_confirm:
    directory: "{{ ratelab_folder }}"
    manager: "{{ ratelab_manager }}"
    manifest: "{{ plan.manifest }}"
    overrides: "{{ plan.overrides }}"
    listeners: "{{ plan.listeners }}"
    limiter_count: "{{ plan.limiter_count }}"
    standalone: "{{ not plan.address }}"
