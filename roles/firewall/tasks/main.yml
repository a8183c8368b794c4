- name: Install nftables where it is missing
  ansible.builtin.package:
    name: nftables
    use: "{{ 'apt' if ansible_facts.ratelab_host.has_apt else 'auto' }}"
    update_cache: true
    update_cache_retries: "{{ 2 if ansible_facts.ratelab_host.has_apt else omit }}"
    install_recommends: "{{ false if ansible_facts.ratelab_host.has_apt else omit }}"
  when: firewall_ports | length > 0 and not ansible_facts.ratelab_host.has_nft
  register: __firewall_package
  # Check mode fetches no package lists, so the package manager may not know the name yet.
  failed_when: __firewall_package is failed and not ansible_check_mode
  changed_when: true

- name: Restrict the exposed ports to their sources
  ratelab.stack.ratelab_service:
    directory: "{{ ratelab_folder }}"
    role: firewall
    services: "{{ lookup('template', 'services.yml.j2') | from_yaml if firewall_ports else [] }}"
