"""Real processes that talk on loopback, and on nothing else."""

import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A network of the test's own holds nothing but loopback, whatever gloo makes of the host's name.
NAMESPACE = ["unshare", "--user", "--map-root-user", "--net", "--uts"]


def run_alone(function, *arguments, n_devices=1):
    """The exit status of a call in a process of its own."""
    return subprocess.run(command(function, *arguments), **settings(n_devices)).returncode


def run_pair(function, *arguments, n_devices=1):
    """The exit statuses of a call in two processes, joined by `jax.distributed`."""
    work = function.__module__, function.__name__, arguments
    if shutil.which("unshare") and not subprocess.run([*NAMESPACE, "true"]).returncode:
        line = NAMESPACE + command(launch_isolated, *work)
    elif socket.gethostname() in loopback_names():
        line = command(launch, *work)
    else:
        pytest.skip("gloo would listen beyond loopback, and there are no network namespaces")
    done = subprocess.run(line, check=True, stdout=subprocess.PIPE, **settings(n_devices))
    return json.loads(done.stdout.splitlines()[-1])


def launch(*work):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    pair = [subprocess.Popen(command(join, process, port, *work)) for process in (0, 1)]
    try:
        print(json.dumps([process.wait(240) for process in pair]))
    finally:
        for process in pair:
            process.kill()


def launch_isolated(*work):
    """Inside new namespaces: raise loopback, and name the host after it."""
    import fcntl
    import struct

    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))
    socket.sethostname("127.0.0.1")
    launch(*work)


def join(process, port, module, name, arguments):
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, initialization_timeout=120
    )
    getattr(importlib.import_module(module), name)(*arguments)


def command(function, *arguments):
    code = f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
    return [sys.executable, "-c", code]


def settings(n_devices):
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment = kept | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(n_devices)}
    return {"cwd": ROOT, "env": environment, "timeout": 300}


def loopback_names():
    """Names that the hosts file maps to loopback alone. No name server is asked."""
    hosts = Path("/etc/hosts")
    lines = hosts.read_text().splitlines() if hosts.exists() else []
    local, remote = set(), set()
    for address, *names in filter(None, (line.split("#")[0].split() for line in lines)):
        (local if address.startswith("127.") or address == "::1" else remote).update(names)
    return local - remote
