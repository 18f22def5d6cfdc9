"""From audio to transcripts and scores."""
