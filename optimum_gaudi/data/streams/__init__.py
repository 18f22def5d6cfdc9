"""Corpora that are read while they are trained on, in bounded memory."""
