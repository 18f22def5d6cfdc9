"""How a model is run: the plan, the runner, warm-up, and preparing for inference."""
