"""A Ray cluster of real nodes that keeps to 127.0.0.1. Run as a script, it is `ray` itself."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    # On any system, this is what stops Ray from swapping 127.0.0.1 for an outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    # At its default of 15, a worker gets no time on a busy machine.
    "RAY_worker_niceness": "0",
}


class LocalCluster:
    def __init__(self, folder, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.folder, self.variables, self.nodes = folder, {**VARIABLES, **variables}, {}

    def add_node(self, name, gpus=0, **resources):
        head = ["--head", f"--port={self.port}", f"--temp-dir={self.folder}"]
        head += ["--include-dashboard=false", "--disable-usage-stats"]
        options = [
            *([f"--address={self.address}"] if self.nodes else head),
            *("--block", "--node-ip-address=127.0.0.1", "--object-store-memory=80000000"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--num-cpus=1", f"--num-gpus={gpus}", f"--resources={json.dumps(resources)}"),
        ]
        log = self.folder / f"{name}.log"
        with log.open("w") as file:
            self.nodes[name] = psutil.Popen(
                [sys.executable, "-u", __file__, "start", *options],
                env={**os.environ, **self.variables, "NODE_NAME": name},
                cwd=self.folder,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        while "Ray runtime started" not in log.read_text():
            assert self.nodes[name].poll() is None, log.read_text()
            time.sleep(0.2)

    def processes(self, name):
        node = self.nodes[name]
        return [node, *node.children(recursive=True)] if node.poll() is None else []

    def kill_node(self, name):
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes[name].wait()

    def close(self):
        for name in reversed(self.nodes):
            self.kill_node(name)


if __name__ == "__main__":
    from ray._private import ray_constants, services
    from ray._private.node import Node
    from ray.scripts.scripts import main

    # Even with the dashboard and statistics off, Ray starts this server, which then asks the
    # cloud providers' metadata addresses where it is running.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    # With the variable above, `ray start` would join no cluster. This keeps just its address.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda *_: "127.0.0.1"
    main()
