"""Running one compiled program on several shares of the chains at once.

Each device gets chains of its own. With a single CPU device each core does, since XLA's own
threads do little for these kernels.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from stoqjax.arrays import Array
from stoqjax.runtime import devices
from stoqjax.runtime.hardware import LANES, hardware
from stoqjax.runtime.programs import KERNEL_OPTIONS, Options, Program

# The least work that repays a thread.
_UPDATES_PER_THREAD = 1 << 18


class Spread:
    """How chains are shared out. Every array that it handles has the chains on its last axis.

    With `widest`, a share holds about that many chains at most, and fills whole vectors.
    """

    def __init__(
        self, n_chains: int, updates_per_chain: float = np.inf, widest: int | None = None
    ) -> None:
        self.n_chains = n_chains
        self._n_devices = workers = devices.device_count() if n_chains > 1 else 1
        if workers == 1 and hardware().is_cpu:
            busy = n_chains * updates_per_chain / _UPDATES_PER_THREAD
            workers = max(int(min(hardware().cores, -(-n_chains // LANES), busy)), 1)
        count = workers * (1 if widest is None else -(-n_chains // (workers * widest)))
        width = -(-n_chains // count)
        if widest is not None:
            width = min(hardware().full_vectors(width), widest)
        # Shares are equal, so the last may hold spare chains.
        self._numbers = np.arange(count * width, dtype=np.uint32).reshape(count, width)

    def numbers(self) -> list[Array]:
        """For each share, the numbers of its chains."""
        return self._placed(list(self._numbers))

    def scatter(self, tree: Any) -> list[Any]:
        """Each share's part of the arrays, as a copy on its device."""
        if self._numbers.shape == (1, self.n_chains):
            return [copied(tree)]
        tree = jax.tree.map(np.asarray, tree)
        return self._placed([_columns(tree, chains) for chains in self._numbers])

    def gather(self, parts: Sequence[Any]) -> Any:
        """One tree of host arrays from the shares' trees."""

        def join(*arrays: Any) -> np.ndarray:
            if self._n_devices > 1:
                arrays = tuple(part for array in arrays for part in _unstacked(array))
            return np.concatenate(arrays, axis=-1)[..., : self.n_chains]

        return jax.tree.map(join, *parts)

    def map(self, program: "ShareProgram", shared: Any, *parts: Sequence[Any]) -> list[Any]:
        """The results of `program(shared, *part)` for each share's part."""
        shares = list(zip(*parts, strict=True))
        if self._n_devices > 1:
            with jax.set_mesh(devices.mesh()):
                shared = jax.tree.map(devices.replicate, shared)
                return [program.on_devices(shared, *share) for share in shares]
        return on_each_core(program, shared, shares)

    def _placed(self, shares: list[Any]) -> list[Any]:
        if self._n_devices == 1:
            return jax.device_put(shares)
        return [
            jax.tree.map(lambda *a: devices.shard(np.stack(a)), *shares[i : i + self._n_devices])
            for i in range(0, len(shares), self._n_devices)
        ]


class Whole(Spread):
    """One share, for a state whose chains depend on each other. Its arrays may have any shapes.

    `place` puts a tree of arrays on the devices, and XLA then splits the program to match.
    """

    def __init__(self, n_chains: int = 1, place: Callable[[Any], Any] | None = None) -> None:
        self.n_chains, self._place = n_chains, place or copied

    def numbers(self) -> list[Array]:
        return [np.arange(self.n_chains, dtype=np.uint32)]

    def scatter(self, tree: Any) -> list[Any]:
        return [self._place(tree)]

    def gather(self, parts: Sequence[Any]) -> Any:
        # Copies, since a CPU's arrays would be shared with a state that is later donated.
        return jax.tree.map(lambda a: a if is_key(a) else devices.fetch(a).copy(), copied(parts[0]))

    def map(self, program: "ShareProgram", shared: Any, *parts: Sequence[Any]) -> list[Any]:
        return [program(shared, *(part[0] for part in parts))]


class ShareProgram(Program[Any]):
    """A compiled `function(shared, *parts)`, to be run on the parts of each share."""

    def __init__(
        self,
        function: Callable[..., Any],
        donated: tuple[int, ...] = (),
        cpu_options: Options = KERNEL_OPTIONS,
    ) -> None:
        super().__init__(function, donated=donated, cpu_options=cpu_options)
        self.on_devices = Program(
            devices.on_each_device(function), donated=donated, cpu_options=cpu_options
        )


def on_each_core(program: Program[Any], shared: Any, shares: Sequence[tuple]) -> list[Any]:
    """`program(shared, *share)` for shares of one shape, on a CPU's cores at once."""
    jitted = program.jitted(shared, *shares[0])
    if len(shares) == 1 or not hardware().is_cpu:
        return [jitted(shared, *share) for share in shares]
    shared, shares = jax.device_put((shared, shares))
    # Compiled here, because JAX's settings (x64, say) may be local to this thread.
    compiled = jitted.lower(shared, *shares[0]).compile()
    with ThreadPoolExecutor(min(len(shares), hardware().cores)) as pool:
        return list(pool.map(lambda share: jax.block_until_ready(compiled(shared, *share)), shares))


def copied(tree: Any) -> Any:
    """On the device and in buffers of its own, so that a program may take them over."""

    def copy(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            place = leaf.sharding if devices.is_sharded(leaf) else None
            return jax.device_put(leaf, place, may_alias=False)
        return jax.device_put(np.array(leaf))

    return jax.tree.map(copy, tree)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _unstacked(array: Array) -> np.ndarray:
    return devices.fetch(array) if array.size else np.zeros(array.shape, array.dtype)


def _columns(tree: Any, chains: np.ndarray) -> Any:
    def columns(array: np.ndarray) -> np.ndarray:
        if chains[-1] < array.shape[-1]:
            return array[..., chains[0] : chains[-1] + 1].copy()
        return np.take(array, chains % array.shape[-1], axis=-1)

    return jax.tree.map(columns, tree)
