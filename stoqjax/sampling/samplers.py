"""The ways in which `sample` can run chains, each with its own state and its stride."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax.arrays import Array
from stoqjax.sampling import tempering
from stoqjax.sampling.driver import Budget, Chunk, run_steps
from stoqjax.sampling.kernels import Plan, State
from stoqjax.sampling.mixing import DRAWS, Block
from stoqjax.sampling.random import Stream, fork
from stoqjax.sampling.shares import Program
from stoqjax.sampling.starts import farthest_apart
from stoqjax.sampling.targets import COMPILE_COST, MAX_HARDNESS, Target
from stoqjax.sampling.tempering import Ladders, Tempering
from stoqjax.sampling.tiles import loop, working_precision

# Chains that start cold leave wide, shallow basins for deep ones.
_COLDEST_QUENCH = 6.0
_QUENCH_SWEEPS = 16
_TUNING_TURNS, _PROBE_TURNS = (8, 16, 32), 8
_N_TOTALS = 4


class _Recorder(NamedTuple):
    kernel: Any
    energy: Any
    violations: Any
    masks: Array
    stride: Array


@Program
def record(chunk: Chunk, share: Any) -> tuple[Any]:
    """Run a kernel, and after every `stride` steps shift one draw into the block."""
    (kernel, energy, violations, masks, stride), (chains, (state, block)) = chunk.shared, share

    def observe(state: Any, block: Block) -> Block:
        bits = kernel.coldest(state) if isinstance(kernel, Tempering) else state.bits
        latest = jnp.stack([violations(bits), energy(bits), *(masks @ bits.astype(float))])
        totals = jnp.concatenate([block.totals[1:], latest[None]])
        return Block(block.words << 1 | bits.astype(jnp.uint32), totals)

    stream, end = Stream(chunk.seed, chains), chunk.first + chunk.count

    def draw(done: Array, carry: Any) -> Any:
        # A chunk may begin and end between two draws.
        due = (chunk.first // stride + done + 1) * stride
        steps = jnp.maximum(due - stride, chunk.first), jnp.minimum(due, end)
        state, scratch = lax.fori_loop(*steps, lambda i, at: kernel.step(stream, i, *at), carry[:2])
        is_due = (due <= end).astype(np.int32)
        return state, scratch, loop(is_due, lambda _, block: observe(state, block), carry[2])

    draws = (end - 1) // stride - chunk.first // stride + 1
    state, _, block = loop(draws, draw, (state, kernel.scratch(state), block))
    return ((chains, (state, block)),)


class Sampler:
    """Plain chains of one kernel. Nothing is planned or compiled before `start`."""

    sweeps_per_step = 1

    def __init__(
        self, target: Target, kernel: str | Plan, chains: int, seed: Array, budget: Budget
    ) -> None:
        self.target, self.kernel, self.chains = target, kernel, chains
        self.seed, self.budget = seed, budget
        self.stride, self.spent, self._runs = 1, 0.0, 0
        self.state: Any = None

    @property
    def replicas(self) -> int:
        return self.chains

    @property
    def step_cost(self) -> float:
        return self.chains * self.target.cost(self.kernel)

    @property
    def start_cost(self) -> float:
        return COMPILE_COST + 2 * _QUENCH_SWEEPS * self.step_cost

    def start(self, bits: np.ndarray) -> None:
        """Take first states (nodes, chains)."""
        self.bound = self.target.bind(self.kernel)
        quench = np.maximum(np.geomspace(1 / _COLDEST_QUENCH, _COLDEST_QUENCH, self.chains), 1)
        self.state = State(self.bound.in_slots(bits), None)
        for beta in quench, np.ones(self.chains):
            self.state = self.state._replace(beta=working_precision(beta))
            self.run(_QUENCH_SWEEPS, _QUENCH_SWEEPS)

    def start_from(self, other: "Sampler") -> None:
        """Take the most varied of the states of other plain chains."""
        bits = other.state.bits[other.bound.slots]
        energies = np.lexsort(other.last_totals[1::-1]).argsort()
        self._adopt(bits[:, farthest_apart(bits, energies, self.chains)])

    def _adopt(self, bits: np.ndarray) -> None:
        self.bound = self.target.bind(self.kernel)
        self.state = State(self.bound.in_slots(bits), working_precision(np.ones(self.chains)))

    def draw(self, discarded: int) -> tuple[Block, np.ndarray]:
        """A block after some draws that are not kept, and which of its draws are allowed."""
        words, totals = self.run((discarded + DRAWS) * self.stride, self.stride)
        return Block(words[self.bound.slots], totals[:, 1:]), totals[:, 0].ravel() == 0

    def adapt(self, growth: float, saw_forbidden: bool) -> None:
        """Respond to a failed trial."""
        self.stride = math.ceil(self.stride * growth)

    def details(self) -> dict[str, Any]:
        name = self.kernel if isinstance(self.kernel, str) else "planned"
        return {"kernel": name, "chains": self.chains, "stride": self.stride * self.sweeps_per_step}

    def _moves(self) -> Any:
        return self.bound.kernel

    def run(self, steps: int, stride: int) -> Block:
        """The last 32 draws of so many steps, with the nodes in the kernel's order."""
        bound, nodes = self.bound, np.arange(self.target.n_nodes)
        counted = np.stack([nodes < self.target.hbm.n_visible, nodes >= self.target.hbm.n_visible])
        masks = working_precision(bound.in_slots(counted.T).T)
        recorder = _Recorder(self._moves(), bound.energy, bound.violations, masks, np.int32(stride))
        words = np.zeros((bound.kernel.capacity, self.chains), np.uint32)
        block = Block(words, working_precision(np.zeros((DRAWS, _N_TOTALS, self.chains))))
        seed, self._runs = fork(self.seed, self._runs), self._runs + 1
        self.state, block = run_steps(
            record, recorder, seed, (self.state, block), steps, self.step_cost, self.budget
        )
        self.spent += steps * self.step_cost
        self.last_totals = block.totals[-1]
        return block


class TemperedSampler(Sampler):
    """Each chain is the cold end of a ladder of its own."""

    sweeps_per_step = tempering.SWEEPS_PER_SWAP

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.betas = tempering.first_ladder(self.target.length)
        self.hardness, self._turns, self._is_swapping = 1.0, 0, True

    @property
    def replicas(self) -> int:
        return self.chains * len(self.betas)

    @property
    def step_cost(self) -> float:
        sweeps = self.sweeps_per_step * self.target.cost(self.kernel)
        return self.replicas * (sweeps + self.target.cost("gibbs") / 2)

    @property
    def start_cost(self) -> float:
        return COMPILE_COST + (sum(_TUNING_TURNS) + _PROBE_TURNS) * self.step_cost

    def start(self, bits: np.ndarray) -> None:
        self._adopt(bits)

    def _adopt(self, bits: np.ndarray) -> None:
        self.place(bits)
        for turns in _TUNING_TURNS:
            self.run(turns, turns)
            self.retune(resize=False)
        # Clusters flip whole modes, which would pass for forgetting.
        if self.kernel in ("gibbs", "paths"):
            before, self._is_swapping = self.state.by_rung()[self.bound.slots], False
            self.run(_PROBE_TURNS, _PROBE_TURNS)
            after, self._is_swapping = self.state.by_rung(), True
            first = tempering.needless_rungs(before, after[self.bound.slots])
            self.betas, self.state = self.betas[first:], Ladders.of(after[:, first:])

    def place(self, bits: np.ndarray) -> None:
        """Start each ladder wholly in one state, so that ladders agree only once they forget it."""
        self.bound = self.target.bind(self.kernel, self.hardness)
        self.state = Ladders.of(np.repeat(self.bound.in_slots(bits)[:, None], len(self.betas), 1))

    def adapt(self, growth: float, saw_forbidden: bool) -> None:
        super().adapt(growth, saw_forbidden)
        self.retune(resize=True)
        if saw_forbidden and self.hardness < MAX_HARDNESS:
            self.hardness *= 2
            self.bound = self.target.bind(self.kernel, self.hardness)

    def details(self) -> dict[str, Any]:
        return super().details() | {
            "betas": self.betas,
            "swap_rates": tempering.swap_rates(self.state, self._turns),
            "round_trips": int(self.state.trips.sum()),
        }

    def retune(self, resize: bool) -> None:
        self.betas, self.state = tempering.retuned(self.betas, self.state, self._turns, resize)

    def _moves(self) -> Tempering:
        betas, is_swapping = working_precision(self.betas), np.bool_(self._is_swapping)
        return Tempering(self.bound.kernel, self.bound.energy, betas, is_swapping)

    def run(self, steps: int, stride: int) -> Block:
        self.state, self._turns = self.state.restarted(), steps
        return super().run(steps, stride)
