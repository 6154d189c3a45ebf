"""Ways to get a program past a fault while it runs."""
