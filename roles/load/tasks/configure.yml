- name: Write the locust command
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    role: load
    scripts: {locust: "{{ __load_launcher }}"}
  when: ansible_facts.ratelab_host.scripts.get('locust') != __load_launcher
