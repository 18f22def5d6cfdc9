"""Saving, resuming and stopping."""
