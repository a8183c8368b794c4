# ratelab_archives lists the `outdated` archives of one or more program lookups.
- name: Upload and unpack the programs
  ratelab.stack.ratelab_install:
    directory: "{{ ratelab_folder }}"
    archives: "{{ ratelab_archives }}"
