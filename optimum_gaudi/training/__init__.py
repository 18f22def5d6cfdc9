"""Thin subclasses of transformers' Trainer and its arguments."""
