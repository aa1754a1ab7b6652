"""A model's own arithmetic, run faster on an x86 CPU."""
