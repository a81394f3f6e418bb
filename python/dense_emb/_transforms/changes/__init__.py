"""Publishing what has changed in a model, and applying it to a copy."""
