"""A real Ray cluster whose nodes are process trees on this machine, and talk on loopback alone."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil


def loopback_settings(folder):
    """The environment in which Ray contacts no other host, and keeps its files in ``folder``."""
    # Without this file a head asks the cloud metadata addresses where it runs, and without the
    # second variable Ray finds its own address by routing towards a public server.
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {
        "HOME": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # A head would report there that reporting is off.
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class Cluster:
    """``Cluster(head={"num_cpus": 1}, ...)``. A node's processes have its name in ``NODE``.

    ``environment`` is what every process that joins it must have.
    """

    def __init__(self, **nodes):
        self._folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))  # Short, for its sockets.
        self.environment = loopback_settings(self._folder)
        unwanted = ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES")
        inherited = {name: value for name, value in os.environ.items() if name not in unwanted}
        self._owner = subprocess.Popen(
            [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}, None, '__main__')"],
            env=inherited | self.environment | {"NODES": json.dumps(nodes)},
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.environment["RAY_ADDRESS"], self._pids = json.loads(self._owner.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _kill_trees([self._owner.pid])
        self._owner.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def kill(self, name):
        """As a power cut would: all of the node's processes at once."""
        _kill_trees(self._pids.pop(name))


def _kill_trees(pids):
    roots = list(map(psutil.Process, pids))
    processes = [*roots, *(child for root in roots for child in root.children(recursive=True))]
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.Error):
                end(process)


def _own_the_nodes():
    """In a process of its own, since Ray reads its settings when it is imported."""
    from ray import cluster_utils

    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cluster, pids = cluster_utils.Cluster(), {}
    for name, resources in json.loads(os.environ["NODES"]).items():
        os.environ["NODE"] = name
        node = cluster.add_node(
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            dashboard_agent_listen_port=0,
            **resources,
        )
        pids[name] = [info.process.pid for infos in node.all_processes.values() for info in infos]
    print(json.dumps([cluster.address, pids]), file=answer, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _own_the_nodes()
