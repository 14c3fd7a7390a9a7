"""Asking the head: what the command line and the Python interface both stand on."""
