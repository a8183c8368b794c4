ratelab_folder: /opt/ratelab
ratelab_manager: systemd
ratelab_python: /usr/bin/python3
ratelab_templates: "{{ role_path }}/../../templates"
ratelab_needed_ports: []
ratelab_needed_address: ""
