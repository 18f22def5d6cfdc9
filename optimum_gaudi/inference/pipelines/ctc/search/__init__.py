"""Beam search over a CTC model's frames, with an n-gram model and hotwords."""
