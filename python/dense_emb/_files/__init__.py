"""Tables in files: the format, the folder that holds them, and what keeps them in it."""
