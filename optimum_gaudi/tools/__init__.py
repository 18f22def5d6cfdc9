"""The commands that inspect a corpus or a machine."""
