"""What each kind of device does, as descriptions and tables. Imports no torch."""

TARGETS = ("cuda", "cpu")
MOST_DEVICES = 64
