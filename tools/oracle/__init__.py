"""Records what a real GPU does with torch's operators, and derives crosstrain's tables from the recording."""
