"""What transducers share, whatever their encoder: a predictor, a joint, their loss and greedy decoding."""
