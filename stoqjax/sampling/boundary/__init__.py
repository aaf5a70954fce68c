"""log Z and samples from truncated contraction, with the checks that make them safe."""
