class ModuleDocFragment:
    DOCUMENTATION = """
options:
  directory: {description: The lab directory on the host., type: str, required: true}
  manager: {description: The service manager., type: str, choices: [systemd, supervisord], default: systemd}
"""
