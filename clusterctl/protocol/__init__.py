"""The messages that travel between processes, and their encoding."""
