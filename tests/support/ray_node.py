"""Runs a node of a Ray cluster until its input closes, and prints the cluster's address: IP CPUS FOLDER [HEAD].

`ray start` would run an API server, which asks the clouds' metadata addresses where it is, even with the dashboard and
usage statistics off. So this starts a node without one.
"""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, **_):
        pass


def main(ip, cpus, folder, head=None):
    options = RayParams(
        node_ip_address=ip,
        gcs_address=head,
        num_cpus=int(cpus),
        num_gpus=0,
        temp_dir=folder,
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        no_monitor=True,
        include_log_monitor=True,
    )
    node = QuietNode(options, head=head is None)
    print(node.gcs_address, flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
