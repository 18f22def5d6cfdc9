"""Labels, speaker vectors and features: what an encoder gives for a clip, other than text."""
