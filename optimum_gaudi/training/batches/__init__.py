"""Where a trainer's batches come from: a caller's collator, or a recipe's bucket plan."""
