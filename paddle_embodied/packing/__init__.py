"""Counts the tokens of conversation JSONL, packs it into full sequences and checks the packs. No Paddle."""
