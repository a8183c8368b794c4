# The two-envoys lab as a textbook builds it: builtin modules, and one task for each resource.
# It uses the same templates and programs as the roles. benchmarks/provision.py gives it the variables.
- name: Build the labs
  hosts: labs
  become: true
  gather_subset: [min]
  vars_files: [../../playbooks/roles/plan/vars/main.yml]
  vars:
    ratelab_folder: /opt/ratelab
    templates: ../../templates
    lib: "{{ ratelab_folder }}/.ratelab/lib"
    python: [env, "PYTHONPATH={{ lib }}/code:{{ lib }}/services", /usr/bin/python3, -P, -S]
    envoy: ["{{ lib }}/envoy/envoy", --concurrency, "1", --disable-hot-restart, --config-path]
    redis_extra_config: ""
    ratelimit_binary: ""
    units:
      redis: [sh, .ratelab/start-redis.sh, "{{ lib }}/redis/bin/redis-server", redis, redis.conf]
      ratelimit: "{{ python + ['-m', 'ratelab.limiter'] }}"
      echo: "{{ python + ['-m', 'ratelab.echo'] }}"
      envoy-a: "{{ envoy + ['envoy-a.yaml'] }}"
      envoy-b: "{{ envoy + ['envoy-b.yaml'] }}"
  tasks:
    - name: Check the system
      ansible.builtin.assert:
        that: ansible_facts.os_family == 'Debian' and ansible_facts.service_mgr == 'systemd'

    - name: Create the directories
      ansible.builtin.file: {path: "{{ item }}", state: directory, mode: "0755"}
      loop:
        - "{{ ratelab_folder }}/runtime/config"
        - "{{ ratelab_folder }}/.ratelab/access"
        - "{{ lib }}/code"
        - "{{ lib }}/services"
        - "{{ lib }}/load"
        - "{{ lib }}/redis"
        - "{{ lib }}/envoy"

    - name: Install Envoy, Redis, the Python code and libraries
      ansible.builtin.unarchive:
        src: "{{ archives }}/{{ item.key }}.tar.zst"
        dest: "{{ lib }}/{{ item.key }}"
        creates: "{{ lib }}/{{ item.key }}/{{ item.value }}"
      with_dict: {code: ratelab, services: h2corn, load: locust, redis: bin, envoy: envoy}
      notify: Restart

    - name: Write the Redis launcher
      ansible.builtin.template:
        src: "{{ templates }}/start-redis.sh.j2"
        dest: "{{ ratelab_folder }}/.ratelab/start-redis.sh"
        mode: "0644"
      notify: Restart

    - name: Configure Redis
      ansible.builtin.template: {src: "{{ templates }}/redis.conf.j2", dest: "{{ ratelab_folder }}/redis.conf", mode: "0644"}
      vars: {instance: "{{ redis_instances[0] }}"}
      notify: Restart

    - name: Write the rules
      ansible.builtin.copy: {content: "{{ item.value }}", dest: "{{ ratelab_folder }}/{{ item.key }}", mode: "0644"}
      with_dict: "{{ lookup('ratelab.stack.rules', ratelimit_rules).files }}"

    - name: Configure the rate limit service
      ansible.builtin.template:
        src: "{{ templates }}/ratelimit.env.j2"
        dest: "{{ ratelab_folder }}/ratelimit.env"
        mode: "0644"
      vars: {instance: "{{ ratelimit_instances[0] }}"}
      notify: Restart

    - name: Configure the proxies
      ansible.builtin.template:
        src: "{{ templates }}/envoy.yaml.j2"
        dest: "{{ ratelab_folder }}/{{ item.name }}.yaml"
        mode: "0644"
        validate: "{{ lib }}/envoy/envoy --mode validate --config-path %s"
      loop: "{{ envoy_instances }}"
      vars: {instance: "{{ item }}"}
      notify: Restart

    - name: Create the logs
      ansible.builtin.copy: {content: "", dest: "{{ ratelab_folder }}/.ratelab/access/{{ item }}.log", force: false, mode: "0622"}
      loop: [envoy-a, envoy-b]

    - name: Write the units
      ansible.builtin.template:
        src: "{{ templates }}/systemd-unit.j2"
        dest: /etc/systemd/system/ratelab-{{ item.key }}.service
        mode: "0644"
      with_dict: "{{ units }}"
      vars:
        service: "{{ item.key }}"
        command: "{{ item.value }}"
        capture_stdout: "{{ item.key.startswith('envoy') }}"
        environment_files: "{{ ['ratelimit.env'] if item.key == 'ratelimit' else [] }}"
      notify: [Reload systemd, Restart]

    - name: Apply the changes
      ansible.builtin.meta: flush_handlers

    - name: Enable and start the units
      ansible.builtin.systemd_service: {name: "ratelab-{{ item }}", enabled: true, state: started}
      loop: "{{ units | list }}"

    - name: Wait for Redis
      ansible.builtin.wait_for: {port: 6379}

    - name: Wait for the other services, and see a request limited through each proxy
      ansible.builtin.uri: {url: "http://127.0.0.1:{{ item.key }}", status_code: "{{ item.value }}"}
      with_dict:
        8180/healthcheck: 200
        8092/.ratelab/stats: 200
        10083/.ratelab/probe: 429
        10084/.ratelab/probe: 429
      register: response
      until: response is success
      retries: 30
      delay: 1

  handlers:
    - name: Reload systemd
      ansible.builtin.systemd_service: {daemon_reload: true}

    - name: Restart
      ansible.builtin.systemd_service: {name: "ratelab-{{ item }}", state: restarted}
      loop: "{{ units | list }}"
