import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from stoqjax.arrays import as_bits
from stoqjax.errors import InvalidInput

BITS = np.random.default_rng(0).integers(2, size=(700, 300))


@pytest.mark.parametrize(
    "values",
    [
        BITS.tolist(),
        BITS.astype(bool),
        BITS.astype(str),
        BITS.astype(object),
        BITS.astype(jnp.bfloat16),
        np.asfortranarray(BITS.astype(np.uint8)),
        (2 * BITS - 1).astype(np.int8),
        2.0 * BITS - 1,
        (255 * BITS).astype(np.uint8),
        (255 * BITS).astype(np.uint8).view(bool),
        scipy.sparse.csr_array(BITS),
    ],
)
def test_every_coding_gives_the_same_bits(values):
    bits = as_bits(values, "data")
    assert bits.dtype == np.int8
    np.testing.assert_array_equal(bits, BITS)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (2, 3, 4)])
def test_the_shape_is_kept(shape):
    np.testing.assert_array_equal(
        as_bits(np.ones(shape), "x"), np.ones(shape, np.int8), strict=True
    )


@pytest.mark.parametrize(
    ("clean", "value", "remedy"),
    [
        (BITS, 0.5, "threshold"),
        (BITS, np.nan, "missing"),
        (BITS, -1, "throughout"),
        (2 * BITS - 1, 0, "throughout"),
        (255 * BITS, 128, "threshold"),
        (255 * BITS, 1, "throughout"),
    ],
)
def test_the_first_offending_place_is_named(clean, value, remedy):
    values = clean.astype(float)
    values[650, 7] = values[690, 1] = value
    with pytest.raises(InvalidInput, match=rf"^data .* at \[650, 7\]; .*{remedy}"):
        as_bits(values, "data")


@pytest.mark.parametrize(
    "values", [[[0, 1], [1]], ["up", "down"], [0, None], np.ma.array([0, 1], mask=[0, 1]), [1j]]
)
def test_what_is_no_array_of_bits_is_refused(values):
    with pytest.raises(InvalidInput, match=r"^data"):
        as_bits(values, "data")


def test_only_the_result_takes_memory():
    values = np.full((4000, 784), -1, dtype=np.float32)
    tracemalloc.start()
    bits = as_bits(values, "data")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * bits.nbytes
