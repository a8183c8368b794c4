__load_program: "{{ lookup('ratelab.stack.program', 'load') }}"
__load_launcher: >-
  {{ lookup('template', ratelab_templates ~ '/launcher.sh.j2',
            template_vars={'command': __load_program.command + ['-m', 'locust']}) }}
