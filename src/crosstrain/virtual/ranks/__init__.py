"""What the ranks of a program know about each other."""
