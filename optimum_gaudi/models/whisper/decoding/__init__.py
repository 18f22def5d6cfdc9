"""Decoding as static functions over slots, each of which holds one window."""
