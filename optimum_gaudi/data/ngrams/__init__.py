"""Readers of n-gram language models: ARPA files and KenLM binaries."""
