"""Buckets of parameters, the engine that gathers and reduces them, and the optimizer that updates the shards."""
