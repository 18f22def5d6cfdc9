"""What reaches the optimizer."""
