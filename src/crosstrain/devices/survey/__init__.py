"""What this machine has, for `crosstrain env`. Only a child process imports torch."""
