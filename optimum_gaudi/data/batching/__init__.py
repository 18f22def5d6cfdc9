"""From utterances to batches of planned shapes."""
