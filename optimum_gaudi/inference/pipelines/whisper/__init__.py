"""Transcribing with Whisper."""
