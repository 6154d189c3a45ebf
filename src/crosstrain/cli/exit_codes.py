"""These are stable."""

PASS = 0
FAIL = 1
USAGE = 2
INCONCLUSIVE = 3
OWN_BUG = 70
