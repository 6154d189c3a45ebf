"""Notebooks: running one from the command line, and crosstrain inside a kernel."""
