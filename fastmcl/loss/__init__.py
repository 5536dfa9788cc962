"""The public op: its config, the PyTorch reference, the fused custom op and the modules."""
