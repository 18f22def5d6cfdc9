"""From a corpus on disk to batches of a few fixed shapes."""
