"""Transcription over HTTP, in OpenAI's and OPEA's protocols."""
