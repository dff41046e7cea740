"""Paddle's fused GPU operations. None has run on a GPU yet, so each must first match its plain form: see `trust`."""
