"""Runs a trained policy, in this process or behind a server. The client and the wire format need no Paddle."""
