"""Legal jobs on any dimod sampler. Ocean finds the embeddings and carries the jobs."""
