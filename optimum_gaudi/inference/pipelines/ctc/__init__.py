"""Transcribing with a CTC head."""
