"""FP8 inference: measuring a model, the file of measurements, and the layers made from it."""
