"""A table's description, and what happens to its rows: first values, growth and loading."""
