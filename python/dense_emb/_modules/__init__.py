"""The modules and their functions. Each tells `registry.py` how it is transformed."""
