# With localhost, an inventory that has no hosts is an error too.
- name: Read the inventory
  hosts: all,localhost
  gather_facts: false
  tasks:
    - name: Plan
      ansible.builtin.import_role: {name: ratelab, tasks_from: plan}
