"""Saving, resharding and exporting weights, and reading those of others."""
