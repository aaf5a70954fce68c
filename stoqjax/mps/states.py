"""Matrix product states in the Z basis: overlaps, sums and independent samples."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.mps.truncation import split

Tensor = Float[np.ndarray, "left 2 right"]
# Entries of the samples' vectors that are handled at once, so that they stay in the cache.
_CHUNK = 1 << 16


class MPS(NamedTuple):
    """The amplitude of some bits is the product of `tensors[k][:, bits[sites[k]], :]` over k.

    It is right-canonical: the rows of each `tensor.reshape(left, -1)` are orthonormal.
    """

    sites: Int[np.ndarray, " places"]
    tensors: list[Tensor]

    @classmethod
    def of(cls, sites: np.ndarray, tensors: list[Tensor]) -> "MPS":
        """Normalise any tensors. Like `truncated`, this reverses the order of the sites."""
        rest, made = np.ones((1, 1)), []
        for tensor in tensors:
            isometry, rest = np.linalg.qr(_absorbed(rest, tensor))
            made.append(isometry.reshape(-1, 2, isometry.shape[1]).T)
            rest /= np.linalg.norm(rest)
        made[-1] *= rest.item()
        return cls(sites[::-1], made[::-1])

    @property
    def bond(self) -> int:
        return max(len(tensor) for tensor in self.tensors)

    @property
    def places(self) -> Int[np.ndarray, " sites"]:
        return np.argsort(self.sites)

    def along(self, sites: np.ndarray) -> list[Tensor]:
        """The tensors for its order of the sites, or for the reverse."""
        return self.tensors if sites[0] == self.sites[0] else [t.T for t in self.tensors[::-1]]

    def truncated(self, most: int, cutoff: float = 0.0) -> "MPS":
        """With at most `most` states on each bond, and fewer where that discards only `cutoff`."""
        rest, made = np.ones((1, 1)), []
        for tensor in self.tensors:
            left, values, right, _ = split(_absorbed(rest, tensor), most, cutoff)
            made.append(left.reshape(-1, 2, len(values)).T)
            rest = (values / np.linalg.norm(values))[:, None] * right
        made[-1] *= rest.item()
        return MPS(self.sites[::-1], made[::-1])

    def flipped(self) -> "MPS":
        return MPS(self.sites, [tensor[:, ::-1] for tensor in self.tensors])

    def plus(self, other: "MPS") -> "MPS":
        """The normalised sum, whose bonds are the sums of the bonds."""
        tensors = []
        for first, second in zip(self.tensors, other.along(self.sites), strict=True):
            tensor = np.zeros((len(first) + len(second), 2, first.shape[2] + second.shape[2]))
            tensor[: len(first), :, : first.shape[2]] = first
            tensor[len(first) :, :, first.shape[2] :] = second
            tensors.append(tensor)
        tensors[0] = tensors[0].sum(axis=0, keepdims=True)
        tensors[-1] = tensors[-1].sum(axis=2, keepdims=True)
        return MPS.of(self.sites, tensors)

    def overlap(self, other: "MPS") -> float:
        between = np.ones((1, 1))
        for bra, ket in zip(self.tensors, other.along(self.sites), strict=True):
            between = bra.reshape(-1, bra.shape[2]).T @ _absorbed(between, ket)
        return between.item()

    def distance(self, other: "MPS") -> float:
        """In the 2-norm, whatever the signs. Rounding hides distances below about 1e-7."""
        return math.sqrt(abs(2 - 2 * abs(self.overlap(other))))

    def positive(self) -> "MPS":
        """With the sign that makes a likely amplitude positive."""
        vector = np.ones(1)
        for tensor in self.tensors:
            vector = max(np.tensordot(vector, tensor, 1), key=lambda branch: branch @ branch)
            vector /= np.linalg.norm(vector)
        return MPS(self.sites, [vector.item() * self.tensors[0], *self.tensors[1:]])

    def sample(self, rng: np.random.Generator, count: int) -> Int8[np.ndarray, "count sites"]:
        """Independent draws from the squared amplitudes, site after site."""
        bits = np.empty((len(self.sites), count), np.int8)
        matrices = [tensor.reshape(len(tensor), -1).T.astype(np.float32) for tensor in self.tensors]
        size = max(_CHUNK // self.bond, 256)
        for first in range(0, count, size):
            part = bits[:, first : first + size]
            vectors = np.ones((1, part.shape[1]), np.float32)
            for site, matrix in zip(self.sites, matrices, strict=True):
                branches = (matrix @ vectors).reshape(2, -1, part.shape[1])
                weights = np.einsum("sbn,sbn->sn", branches, branches)
                part[site] = is_one = rng.random(part.shape[1]) * weights.sum(axis=0) < weights[1]
                factors = np.stack([~is_one, is_one]) / np.sqrt(np.where(is_one, *weights[::-1]))
                vectors = np.einsum("sbn,sn->bn", branches, factors)
        return np.ascontiguousarray(bits.T)


def _absorbed(matrix: np.ndarray, tensor: Tensor) -> Float[np.ndarray, "rows_and_site right"]:
    return (matrix @ tensor.reshape(len(tensor), -1)).reshape(-1, tensor.shape[2])
