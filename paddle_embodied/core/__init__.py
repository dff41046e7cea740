"""Interfaces, registries, errors and configuration. Nothing here imports Paddle."""
