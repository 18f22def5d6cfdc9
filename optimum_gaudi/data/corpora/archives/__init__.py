"""Tar shards, which are read in one pass and never unpacked: WebDataset, NeMo's tarred sets and Lhotse Shar."""
