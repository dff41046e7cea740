"""Reversible NumPy steps between robot units and what a model reads."""
