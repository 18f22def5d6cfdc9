"""What the conformers share. The children have wav2vec2-conformer's names, and a port with others gives aliases."""
