"""Closed-loop and open-loop evaluation, and their reports. Nothing here imports Paddle."""
