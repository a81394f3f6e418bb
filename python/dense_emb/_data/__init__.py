"""From ids as people have them to a `Batch`."""
