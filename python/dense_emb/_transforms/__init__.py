"""What changes a whole model: `convert`, `quantize`, `to_torch` and export."""
