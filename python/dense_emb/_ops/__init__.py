"""The operators, below autograd. Each has one file, which `operator.py` describes."""
