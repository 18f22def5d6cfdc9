"""The precisions for inference. This imports no torch, as `--help` lists them."""

FLOATS = ("float32", "bfloat16")
EIGHT_BITS = ("int8", "float8")
"""The heavy layers compute in these, and the rest in the model's own floating point."""
PRECISIONS = (*FLOATS, *EIGHT_BITS)
FP8_TARGETS = ("gaudi2", "gaudi3")
