"""A real Redis Cluster on reserved ports."""

from contextlib import ExitStack, contextmanager

from support.redis_server import RedisServer
from support.waiting import reserve_ports, wait_until


@contextmanager
def start_cluster(directory, node_count, primary_count):
    """Yield the nodes. The first `primary_count` share the slots evenly, and the others are empty primaries."""
    with ExitStack() as stack:
        nodes = []
        for bus_port in reserve_ports(node_count):
            options = f"--cluster-enabled yes --cluster-port {bus_port} --cluster-config-file nodes-{bus_port}.conf"
            options += " --cluster-require-full-coverage no --repl-diskless-sync-delay 0"
            node = stack.enter_context(RedisServer(directory, *options.split()))
            run_cluster_command(node, "SET-CONFIG-EPOCH", len(nodes) + 1)
            for other in nodes:
                run_cluster_command(other, "MEET", "127.0.0.1", node.port, bus_port)
            nodes.append(node)
        for index, node in enumerate(nodes[:primary_count]):
            first, end = (16384 * number // primary_count for number in (index, index + 1))
            run_cluster_command(node, "ADDSLOTSRANGE", first, end - 1)
        expected = "cluster_state:ok", "cluster_slots_ok:16384", f"cluster_known_nodes:{node_count}"
        wait_until(lambda: all(line in run_cluster_command(node, "INFO") for node in nodes for line in expected))
        yield nodes


def run_cluster_command(node, *arguments):
    return node.client.execute_command("cluster", *arguments)
