"""Ranks and what crosses between them: the world, collectives, their order, and faults."""
