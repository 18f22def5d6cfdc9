"""Rates, traces and the progress bar."""
