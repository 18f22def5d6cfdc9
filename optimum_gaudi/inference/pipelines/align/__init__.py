"""Times for text that is known."""
