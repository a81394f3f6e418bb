"""Plain values and their checks. Nothing here calls an operator."""
