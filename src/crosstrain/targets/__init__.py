"""What each kind of device does, as descriptions and tables. Imports no torch."""

MOST_DEVICES = 64
