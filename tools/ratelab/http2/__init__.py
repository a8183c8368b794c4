"""HTTP/2 without I/O, for the limiter's gRPC server and for the load generator.

It replaces a library because of the speed targets: h2 costs several times a whole decision for each stream, and an
ASGI server adds a task and a thread switch. See benchmarks/limiter.py and benchmarks/load.py.
"""
