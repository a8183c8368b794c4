- name: Assign the services to the hosts # noqa: run-once[task]
  ansible.builtin.set_fact:
    __ratelab_plans: "{{ lookup('ratelab.stack.plan', 'groups' if ratelab_groups_only | default(false) else 'hosts') }}"
  run_once: true
