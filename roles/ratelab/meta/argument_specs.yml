argument_specs:
  main:
    short_description: Check a host, and provide the tasks that the other roles share
    options:
      ratelab_folder:
        description: Holds the configs, and under .ratelab the programs and secrets.
        type: str
      ratelab_manager:
        description: supervisord is for the local labs of the ratelab command.
        choices: [systemd, supervisord]
      ratelab_python:
        description: The host's Python, 3.8 or newer. Before 3.11, the services get one from the controller.
        type: str
      ratelab_templates:
        description: The controller's directory of config and unit templates.
        type: str
      ratelab_needed_ports:
        description: The ports that must be free or used by this lab, each as a pair of the variable that sets it and its number.
        type: list
      ratelab_needed_address:
        description: An address that the host must have.
        type: str
