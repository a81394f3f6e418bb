"""When tests reset `torch.compile`."""

import torch
from reference_cache import once_for_all_backends

# Tracing is the same for the CPU's kernels and the simulator's, so both may run one graph.
forget_other_tests_graphs = once_for_all_backends(torch.compiler.reset)


def reset_compiler_on_torch_2_11():
    """As the docs ask. Its graphs do not notice a change to a parameter's shape or attributes."""
    if torch.__version__ < "2.12":
        torch.compiler.reset()
