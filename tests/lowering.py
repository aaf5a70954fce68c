import re

import jax


def assert_lowers_for_cuda(function, *arguments):
    """The function compiles to a CUDA program that never calls back to the host."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)
    assert exported.platforms == ("cuda",)
    assert not re.search(r"callback|infeed|outfeed|host_transfer", _code(exported.mlir_module()))


def _code(module):
    # Source locations name the calling test, which may itself contain the word "callback".
    return re.sub(r"#loc.*|loc\(.*\)", "", module)
