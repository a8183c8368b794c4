"""Plans hosts, builds artifacts and runs the playbooks."""
