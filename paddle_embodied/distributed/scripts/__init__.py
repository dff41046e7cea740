"""Auto-DP in a script that was written for Paddle. Neither the trainer nor the engine imports any of this."""
