"""Four virtual devices, and two real processes that talk on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.runtime.sharding import Program, Spread

ROOT = Path(__file__).parents[2]
# A network of the test's own holds nothing but loopback, whatever gloo makes of the host's name.
NAMESPACE = ["unshare", "--user", "--map-root-user", "--net", "--uts"]


@Program
def scale_and_shift(weights, share):
    chains, values = share
    return chains, weights * values + chains[None]


def results():
    key, rng = jax.random.key(0), np.random.default_rng(0)
    edges = [(i, (i + 1) % 9) for i in range(9)]
    machine = sx.Ising.from_arrays(rng.normal(size=9), edges, rng.normal(size=9))
    options = {"beta": np.linspace(0.2, 2, 6), "clamp": {3: np.arange(6) % 2}}
    spread, weights = Spread(6), jax.device_put(np.float32(3))
    shares = spread.scatter(np.arange(12, dtype=np.float32).reshape(2, 6))
    for _ in range(2):
        shares = scale_and_shift(weights, shares)
    return {
        "bits": sx.run_chains(key, machine, chains=6, sweeps=7, **options),
        "carried": spread.gather([values for _, values in shares]),
    }


def work(out, process=None, port=None):
    if process is not None:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(process), coordinator_bind_address=address, initialization_timeout=60
        )
    ((numbers, _),) = Spread(6).scatter(None)
    np.savez(out, devices=len(numbers.sharding.device_set), **results())


def launch(folder):
    """Run two processes to their end."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    pair = [subprocess.Popen(command("work", f"{folder}/{i}.npz", str(i), port)) for i in (0, 1)]
    try:
        assert [process.wait(120) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()


def launch_isolated(folder):
    """Inside new namespaces: raise loopback, and name the host after it."""
    import fcntl
    import struct

    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))
    socket.sethostname("127.0.0.1")
    launch(folder)


def command(function, *arguments):
    code = f"from tests.sampling.test_devices import {function} as f; f(*{arguments!r})"
    return [sys.executable, "-c", code]


def run(line, n_devices):
    kept = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment = kept | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(n_devices)}
    subprocess.run(line, cwd=ROOT, env=environment, check=True, timeout=180)


def assert_as_on_one_device(path):
    found = np.load(path)
    assert found["devices"] == 4
    for name, expected in results().items():
        np.testing.assert_array_equal(found[name], expected)


def test_six_chains_on_four_devices(tmp_path):
    run(command("work", str(tmp_path / "out.npz")), n_devices=4)
    assert_as_on_one_device(tmp_path / "out.npz")


def test_two_processes_of_two_devices(tmp_path):
    if shutil.which("unshare") and not subprocess.run([*NAMESPACE, "true"]).returncode:
        line = NAMESPACE + command("launch_isolated", str(tmp_path))
    elif socket.gethostname() in loopback_names():
        line = command("launch", str(tmp_path))
    else:
        pytest.skip("gloo would listen beyond loopback, and there are no network namespaces")
    run(line, n_devices=2)
    for process in (0, 1):
        assert_as_on_one_device(tmp_path / f"{process}.npz")


def loopback_names():
    """Names that the hosts file maps to loopback alone. No name server is asked."""
    hosts = Path("/etc/hosts")
    lines = hosts.read_text().splitlines() if hosts.exists() else []
    local, remote = set(), set()
    for address, *names in filter(None, (line.split("#")[0].split() for line in lines)):
        (local if address.startswith("127.") or address == "::1" else remote).update(names)
    return local - remote
