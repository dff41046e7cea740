"""Layers and maths that several models use."""
