"""Imported by accelerate for its side effects. The simulated card has no collectives."""
