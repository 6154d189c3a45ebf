"""Rehearse a PyTorch program on virtual devices, and run it with its faults repaired."""
