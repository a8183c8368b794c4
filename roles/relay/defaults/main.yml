relay_instances: []
