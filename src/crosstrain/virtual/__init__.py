"""Virtual devices: CPU tensors with real values, and a label that says where each one would be."""
