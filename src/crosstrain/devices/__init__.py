"""Adapters for the real devices that `run` trains on."""
