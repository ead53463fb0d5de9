"""A real Ray cluster whose nodes are process trees on this machine, and talk on loopback alone."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


class Cluster:
    """``environment`` is what the nodes and every process that joins them must have."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Short, for its sockets.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        # Without this file a head asks the cloud metadata addresses where it runs, and without the
        # second variable Ray finds its own address by routing towards a public server.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        self.environment = {
            "HOME": str(self.folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_ADDRESS": f"127.0.0.1:{self._port}",
        }
        self._nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in reversed(self._nodes):
            self.kill(node)
        shutil.rmtree(self.folder, ignore_errors=True)

    def add(self, name, *, cpus, gpus=0, prefix=()):
        """Start a node, the head if it is the first. Its processes have ``name`` in ``NODE``."""
        role = [f"--address={self.environment['RAY_ADDRESS']}"]
        if not self._nodes:
            role = ["--head", f"--port={self._port}", "--include-dashboard=False"]
            role += [f"--temp-dir={self.folder}", "--disable-usage-stats"]
        command = [
            *(*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role),
            *("--node-ip-address=127.0.0.1", f"--num-cpus={cpus}", f"--num-gpus={gpus}"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            "--object-store-memory=100000000",
        ]
        env = os.environ | self.environment | {"NODE": name, "PYTHONUNBUFFERED": "1"}
        for unwanted in ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES"):
            env.pop(unwanted, None)
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            node = subprocess.Popen(command, env=env, cwd=self.folder, stdout=output, stderr=output)
        self._nodes.append(node)
        while "Ray runtime started" not in log.read_text():
            if node.poll() is not None:
                raise RuntimeError(f"The node {name} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        return node

    def kill(self, node):
        """As a power cut would: all of its processes at once."""
        if node.poll() is None:
            root = psutil.Process(node.pid)
            tree = [root, *root.children(recursive=True)]
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in tree:
                    with suppress(psutil.Error):
                        end(process)
            node.wait()
