"""Audio in, chunks out. A segmenter is fed piece by piece, so a file, an upload and a microphone look alike."""
