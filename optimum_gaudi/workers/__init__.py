"""Processes that work beside the device. They know calls and arrays, and nothing of audio or models."""
