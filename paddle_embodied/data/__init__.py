"""Readers and the writer, statistics, caches, the sampler and the loader."""
