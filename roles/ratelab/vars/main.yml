__ratelab_unit_template: "{{ ratelab_templates }}/{{ ratelab_manager }}-unit.j2"
