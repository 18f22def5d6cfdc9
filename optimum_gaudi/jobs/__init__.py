"""Resumable jobs over many clips: one driver, with its journal, outputs, formats and scoring."""
