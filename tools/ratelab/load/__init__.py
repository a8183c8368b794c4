"""The load generator. It runs on the load hosts, so it imports no controller module."""
