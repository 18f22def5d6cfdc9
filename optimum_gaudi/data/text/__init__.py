"""Text files, tables and vocabularies."""
