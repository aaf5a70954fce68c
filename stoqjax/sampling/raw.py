"""`run_chains`: a fixed number of sweeps, with no checks of convergence."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array, is_traced, namespace, real_array, whole_number
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines import Machine, to_hbm
from stoqjax.sampling.dense import dense_dbm
from stoqjax.sampling.draws import SHORT_SLOTS
from stoqjax.sampling.gibbs import Tape
from stoqjax.sampling.kernels import MAX_SHARE_BITS, Kernel, Plan, State, plan_kernel
from stoqjax.sampling.random import Stream, fair_bits, fork, seed_of
from stoqjax.sampling.shares import LANES, Program, Spread, full_vectors
from stoqjax.sampling.tiles import loop, on_cpu, pad_rows, working_precision

MAX_RESULT_BITS = 2**33
MAX_CHAINS = 2**26
MAX_SWEEPS = 2**31 - 1
# Node updates between two chances for Ctrl-C.
_CHUNK_UPDATES = {True: 1 << 30, False: 1 << 34}
# A CPU's share stays in cache if it holds this many bits, but needs a few vectors of chains.
_CACHED_BITS = 1 << 18
# So few chains would leave a vector mostly empty, and run quicker one by one.
_FEW_CHAINS = 4
_BARRIERS_BY_DEFAULT = jax.__version_info__ >= (0, 11)


def run_chains(
    key: Array,
    machine: Machine,
    *,
    chains: int,
    sweeps: int,
    kernel: str | Plan = "gibbs",
    beta: Array = 1.0,
    clamp: Mapping[int, Array] | None = None,
    start: Array | None = None,
) -> Array:
    """Bits (chains, nodes), int8, after `sweeps` sweeps on the weights `exp(-beta * energy)`.

    `kernel` is "gibbs", "paths", "cluster" or the result of `plan_kernel`. `beta` is one number or
    one a chain, and `clamp` maps nodes to one bit or one a chain. `start` has shape (nodes,) or
    (chains, nodes), and is uniformly random by default. A node that a plan clamps and `clamp`
    leaves out keeps its bit from `start`.
    """
    seed, chains = seed_of(key), whole_number(chains, "chains", 1)
    if not is_traced(sweeps) and whole_number(sweeps, "sweeps") > MAX_SWEEPS:
        raise TooLarge(f"sweeps is past the limit of {MAX_SWEEPS:,}; continue a run with `start`")
    if not isinstance(clamp, Mapping | None):
        raise InvalidInput(f"clamp must map nodes to bits, such as {{0: 1}}, not {clamp!r:.60}")
    clamp = clamp or {}
    if not is_traced(machine) and not dense_dbm(machine):
        machine = to_hbm(machine)
    plan = kernel if isinstance(kernel, Plan) else plan_kernel(machine, kernel, clamped=clamp)
    n_nodes = plan.topology.n_nodes
    if n_nodes * chains > MAX_RESULT_BITS or chains > MAX_CHAINS:
        raise TooLarge(
            f"{chains:,} chains of {n_nodes:,} nodes are past the limits of {MAX_CHAINS:,} "
            f"chains and {MAX_RESULT_BITS:,} bits; run fewer chains at a time"
        )
    bound = plan.bind(machine)
    shape = bound.capacity, chains
    state = State(
        _first_bits(fork(seed, 0), plan, shape, clamp, start), _checked_beta(beta, chains)
    )

    run = _run_traced if is_traced(bound, seed, sweeps, state) else _run_in_shares
    bits = run(bound, seed, sweeps, state)
    return namespace(bits).take(bits, plan.sweep.slots, axis=0).T


def _run_traced(kernel: Kernel, seed: Array, sweeps: Array, state: State) -> Array:
    """Inside the caller's program, where neither threads nor compiler options are ours."""
    chains = len(state.beta)
    numbers = np.arange(full_vectors(chains), dtype=np.uint32)
    if len(numbers) > chains:
        state = jax.tree.map(lambda array: array[..., numbers % chains], state)
    if not _BARRIERS_BY_DEFAULT:
        tapes = [replace(t, barriers=False) if isinstance(t, Tape) else t for t in kernel.tapes]
        kernel = replace(kernel, tapes=tuple(tapes))
    kernel, state = jax.lax.stop_gradient((kernel, state))
    shared = kernel, seed, np.int32(0), jnp.int32(sweeps)
    return _run.function(shared, (numbers, state))[1].bits[:, :chains]


def _run_in_shares(kernel: Kernel, seed: Array, sweeps: int, state: State) -> np.ndarray:
    slots, chains = state.bits.shape
    widest = max(1, MAX_SHARE_BITS // slots)
    if on_cpu():
        widest = min(widest, max(4, _CACHED_BITS // slots // LANES) * LANES)
        if chains <= _FEW_CHAINS and all(isinstance(tape, Tape) for tape in kernel.tapes):
            widest, state = 1, State(pad_rows(state.bits, max(slots, SHORT_SLOTS)), state.beta)
    spread = Spread(chains, sweeps * slots, widest)
    kernel, shares = jax.device_put(kernel), spread.scatter(state)
    chunk = max(1, _CHUNK_UPDATES[on_cpu()] // (slots * chains))
    for done in range(0, sweeps, chunk):
        shared = kernel, seed, np.int32(done), np.int32(min(chunk, sweeps - done))
        shares = jax.block_until_ready(_run(shared, shares))
    return spread.gather([state.bits for _, state in shares])


@Program
def _run(shared: Any, share: tuple[Array, State]) -> tuple[Array, State]:
    (kernel, seed, first, count), (chains, state) = shared, share
    state, _ = loop(
        count,
        lambda done, carry: kernel.step(Stream(seed, chains), first + done, *carry),
        (state, kernel.scratch(state)),
    )
    return chains, state


def _checked_beta(beta: Array, chains: int) -> Array:
    beta = real_array(beta, "beta")
    if beta.shape not in ((), (chains,)):
        raise InvalidInput(f"beta must have shape () or ({chains},), not {beta.shape}")
    if not is_traced(beta) and not np.all((beta >= 0) & (beta <= np.finfo(np.float32).max)):
        raise InvalidInput("beta must be finite and not negative")
    return namespace(beta).broadcast_to(working_precision(beta), (chains,))


def _checked_bits(bits: Array, what: str, shape: tuple[int, ...]) -> Array:
    """Bits of `shape`, whose first axis, that of the chains, may be left out."""
    bits = bits if hasattr(bits, "shape") else real_array(bits, what)
    if bits.shape not in (shape[1:], shape):
        raise InvalidInput(f"{what} must have shape {shape[1:]} or {shape}, not {bits.shape}")
    xp = namespace(bits)
    bits = xp.asarray(bits)
    if xp is np and not np.all((bits == 0) | (bits == 1)):
        raise InvalidInput(f"{what} must be bits, 0 or 1; convert spins s with (s + 1) // 2")
    return xp.broadcast_to(bits.astype(np.int8), shape)


def _first_bits(
    seed: Array, plan: Plan, shape: tuple[int, int], clamp: Mapping[int, Array], start: Array | None
) -> Array:
    """The first state, of `shape` (slots, chains)."""
    slots, chains, planned = plan.sweep.slots, shape[1], set(plan.clamped.tolist())
    if unplanned := set(clamp) - planned:
        raise InvalidInput(
            f"the plan moves node {unplanned.pop()}; pass it to plan_kernel(..., clamped=)"
        )
    if start is not None:
        start = _checked_bits(start, "start", (chains, len(slots)))
        bits = _set_rows(np.zeros(shape, np.int8), slots, start.T)
    elif unset := planned - set(clamp):
        raise InvalidInput(f"the plan clamps node {unset.pop()}; give its bit in clamp or start")
    else:
        bits = fair_bits(seed, shape)
    if not clamp:
        return bits
    rows = [_checked_bits(bit, f"clamp[{node}]", (chains,)) for node, bit in clamp.items()]
    return _set_rows(bits, slots[list(clamp)], namespace(rows).stack(rows))


def _set_rows(bits: Array, slots: np.ndarray, rows: Array) -> Array:
    if is_traced(bits, rows):
        return jnp.asarray(bits).at[slots].set(rows, unique_indices=True)
    bits[slots] = rows
    return bits
