"""The live page: its HTTP server, and the controller that runs its commands on a lab."""
