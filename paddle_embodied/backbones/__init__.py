"""Pretrained networks, each written once. Layers carry their upstream names wherever they can."""
