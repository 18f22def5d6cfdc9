"""Many clips: the journal, outputs, formats and scores."""
