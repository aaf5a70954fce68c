"""The form in which a machine is trained, the way back, and the first values of a new machine."""

from typing import Any

import jax
import numpy as np

from stoqjax.arrays import is_traced, segment_sum
from stoqjax.errors import InvalidInput
from stoqjax.machines import DBM, RBM, BoltzmannMachine, Ising, SparseWeights
from stoqjax.machines.layered import INITIAL_WEIGHT_SCALE
from stoqjax.sampling.kernels.dense_layout import dense_dbm
from stoqjax.training.graph import Graph
from stoqjax.training.layers import Layers
from stoqjax.training.network import Network

# A machine with zero biases and no weight above this has learnt nothing yet.
_UNTRAINED_WEIGHT = 0.5


def family(machine: Any) -> type[Network]:
    return Graph if isinstance(machine, BoltzmannMachine) else Layers


def uncentred(machine: Any) -> Network:
    kind = family(machine)
    return kind(machine, tuple(np.zeros(len(bias), bias.dtype) for bias in kind.parts(machine)[1]))


def count_weights(machine: Any) -> int:
    return sum(weights.size for weights in family(machine).parts(machine)[0])


def trainable(model: Any) -> Any:
    """A dense RBM or DBM as it is, and any other pairwise machine as a `BoltzmannMachine`."""
    if not isinstance(model, RBM | DBM | BoltzmannMachine | Ising):
        raise InvalidInput(
            "the model must be an RBM, DBM, BoltzmannMachine or Ising, not a "
            f"{type(model).__name__}; the order is fit(key, model, data)"
        )
    if is_traced(model):
        raise InvalidInput("fit decides from values, so it cannot run inside jit, vmap or grad")
    model = jax.tree.map(lambda array: np.asarray(array, float), model)
    if model.offset.ndim or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        raise InvalidInput("the model must be one machine, with finite weights and biases")
    if not model.n_visible:
        raise InvalidInput("the model has no visible nodes to fit; set its n_visible")
    if isinstance(model, Ising):
        biases = 2 * (_at_nodes(model, model.J) - model.h)
        return BoltzmannMachine(model.topology, model.labels, biases, -4 * model.J, model.offset)
    if isinstance(model, BoltzmannMachine) or dense_dbm(model):
        return model
    return (model.as_dbm() if isinstance(model, RBM) else model).to_boltzmann_machine()


def restored(model: Any, machine: Any) -> Any:
    """`machine`, trained from `trainable(model)`, with the type, graph and labels of `model`."""
    machine = jax.tree.map(np.array, machine)
    if type(machine) is type(model):
        return machine
    if isinstance(model, Ising):
        couplings = -machine.weights / 4
        fields = _at_nodes(model, couplings) - machine.biases / 2
        return Ising(model.topology, model.labels, fields, couplings, model.offset)
    dbm = model.as_dbm() if isinstance(model, RBM) else model
    shapes = [np.shape(w.values if isinstance(w, SparseWeights) else w) for w in dbm.weights]
    values = np.split(machine.weights, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    weights = [part.reshape(shape) for part, shape in zip(values, shapes, strict=True)]
    return Layers.with_parts(model, weights, np.split(machine.biases, np.cumsum(dbm.sizes)[:-1]))


def is_new(model: Any) -> bool:
    if isinstance(model, Ising):
        weights, biases = (model.J,), (model.h,)
    else:
        weights, biases = family(model).parts(model)
    largest = max((np.abs(part).max(initial=0) for part in map(np.asarray, weights)), default=0)
    return largest <= _UNTRAINED_WEIGHT and not any(np.asarray(part).any() for part in biases)


def without_symmetry(machine: Any, rng: np.random.Generator) -> Any:
    """Hidden nodes with equal weights get equal gradients for ever, so such weights get noise."""
    weights, biases = family(machine).parts(machine)
    weights = tuple(
        part + rng.normal(0, INITIAL_WEIGHT_SCALE, part.shape)
        if machine.n_hidden and part.size and part.min() == part.max()
        else part
        for part in weights
    )
    return family(machine).with_parts(machine, weights, biases)


def emboldened(machine: Any, rng: np.random.Generator) -> Any:
    """Weights of about 1, at which hidden nodes feel correlations of three or more bits."""
    weights, biases = family(machine).parts(machine)
    # Two sources, so that a DBM's first layers get the same numbers as an RBM of their sizes.
    for_weights, for_biases = rng.spawn(2)
    weights = tuple(part + for_weights.normal(size=part.shape) for part in weights)
    # With zero biases the machine is symmetric under flipping all bits, and might stay so.
    biases = uncentred(machine).split(
        np.append(np.zeros(machine.n_visible), for_biases.normal(size=machine.n_hidden))
    )
    return family(machine).with_parts(machine, weights, biases)


def with_means(machine: Any, visible_means: np.ndarray) -> Any:
    """Adds biases that give visible nodes these means, and hidden ones 1/2, at mean field."""
    network = uncentred(machine)
    means = np.append(visible_means, np.full(machine.n_hidden, 0.5))
    weights, biases = network.parts(machine)
    if isinstance(machine, BoltzmannMachine):
        terms = weights[0][:, None] * means[machine.edges[:, ::-1]]
        pulls = segment_sum(terms.ravel(), machine.edges.ravel(), machine.n_nodes)
    else:
        pulls, layers = np.zeros(machine.n_nodes), network.split(means)
        for layer, matrix in enumerate(weights):
            network.split(pulls)[layer][:] += matrix @ layers[layer + 1]
            network.split(pulls)[layer + 1][:] += layers[layer] @ matrix
    total = np.concatenate(biases) + np.log(means / (1 - means)) - pulls
    return network.with_parts(machine, weights, network.split(total))


def _at_nodes(model: Ising, on_edges: np.ndarray) -> np.ndarray:
    return segment_sum(np.repeat(on_edges, 2), model.edges.ravel(), model.n_nodes)
