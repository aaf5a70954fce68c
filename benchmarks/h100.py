"""What a job would ask of an H100, counted by XLA's CUDA compiler on a machine without a card.

It needs `jax[cuda13]`, but no driver. The job runs on the CPU with an accelerator's shapes, and
each program that it calls is then compiled for the card. These are counts, not timings.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from stoqjax.runtime.hardware import VARIABLE
from stoqjax.runtime.programs import Program

# The published figures of an H100 SXM5, under XLA's names for them.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_929_347_584,
}
_FREE = {
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%\S+ = (?:\(.*?\)|\S+) ([a-z-]+)\((.*)")


class Counts(NamedTuple):
    """A launch is one kernel. A wait is a branch, or a test of a loop whose length is data.

    Such `open_loops` are counted as if they took one turn. `memory` is the most that one program
    holds, `uploaded` what the host sends, both in bytes. `texts` are the compiled programs.
    """

    launches: int
    waits: int
    open_loops: int
    memory: int
    uploaded: int
    texts: tuple[str, ...]

    def __repr__(self) -> str:
        return ", ".join(
            f"{name} {value:,}" for name, value in zip(self._fields, self[:-1], strict=False)
        )

    def uses(self, pattern: str) -> bool:
        return any(re.search(pattern, text) for text in self.texts)


def is_available() -> bool:
    try:
        _placement()
    except Exception:  # Its type depends on which part of the plug-in is missing.
        return False
    return True


def count(job: Callable[[], Any], only: str = "") -> Counts:
    """Of the library's programs that `job()` calls, if their names match `only`."""
    calls: Counter = Counter()
    examples, uploaded = {}, [0]
    find, put = Program.jitted, jax.device_put

    def upload(tree: Any) -> None:
        arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray)]
        uploaded[0] += sum(array.nbytes for array in arrays)

    def recording(program: Program, *arguments: Any) -> Any:
        jitted = find(program, *arguments)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            upload(arguments)
            if re.search(only, program.function.__name__):
                calls[jitted] += 1
                if jitted not in examples:
                    parts = enumerate(arguments)
                    shapes = [a if i in program.static else _shapes(a) for i, a in parts]
                    examples[jitted] = shapes, jax.config.jax_enable_x64
        return jitted

    with mock.patch.dict(os.environ, {VARIABLE: "accelerator"}):
        with (
            mock.patch.object(Program, "jitted", recording),
            mock.patch.object(jax, "device_put", lambda x, *a, **k: upload(x) or put(x, *a, **k)),
        ):
            jax.block_until_ready(job())
        each = []
        for jitted, (shapes, x64) in examples.items():
            with jax.enable_x64(x64):
                each.append(_compiled(jitted, shapes))
    totals = (
        sum(n * one[i] for one, n in zip(each, calls.values(), strict=True)) for i in range(3)
    )
    memory = max((one.memory for one in each), default=0)
    return Counts(*totals, memory, uploaded[0], tuple(one.texts[0] for one in each))


def count_jitted(function: Callable[..., Any], *arguments: Any) -> Counts:
    """Of one call of `jax.jit(function)`. Nothing is run, so the arguments may be large."""
    with mock.patch.dict(os.environ, {VARIABLE: "accelerator"}):
        return _compiled(jax.jit(lambda *given: function(*given)), _shapes(arguments))


@cache
def _placement() -> jax.sharding.Sharding:
    figures = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    description = (
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {figures} }} "
        'platform_name: "CUDA" runtime_version { major: 13 } dnn_version_info { major: 9 minor: 7 }'
    )
    card = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return jax.NamedSharding(jax.sharding.Mesh(card.devices, "card"), jax.P())


def _shapes(tree: Any) -> Any:
    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        options = {"sharding": _placement(), "weak_type": kind.weak_type}
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, **options)

    return jax.tree.map(shape, tree)


def _compiled(jitted: Any, shapes: Any) -> Counts:
    compiled = jitted.lower(*shapes).compile()
    text, sizes = compiled.as_text(), compiled.memory_analysis()
    memory = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    return Counts(*map(int, _tally(text)), memory - sizes.alias_size_in_bytes, 0, (text,))


def _tally(text: str) -> np.ndarray:
    """Launches, waits and open loops of a compiled module."""
    bodies: dict[str, list[tuple[str, str]]] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            body = bodies["ENTRY" if header[1] else header[2]] = []
        elif instruction := _INSTRUCTION.match(line):
            body.append((instruction[1], instruction[2]))

    def total(name: str) -> np.ndarray:
        return sum((one(*instruction) for instruction in bodies[name]), np.zeros(3, np.int64))

    def one(operation: str, rest: str) -> np.ndarray:
        if operation not in ("while", "call", "conditional"):
            return np.array([operation not in _FREE, 0, 0])
        called = [
            name for name in re.findall(r"%([\w.-]+)", rest.partition(")")[2]) if name in bodies
        ]
        if operation != "while":
            return np.max([*map(total, called)], axis=0) + np.array([0, operation != "call", 0])
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest):
            return int(known[1]) * total(re.findall(r"body=%([\w.-]+)", rest)[0])
        return sum(map(total, called), np.array([0, 2, 1]))

    return total("ENTRY")
