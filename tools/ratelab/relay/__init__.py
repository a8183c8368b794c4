"""A TCP relay in front of one limiter or Redis, for the faults `slow`, `partition` and `reset`."""
