"""Transcribing with a transducer."""
