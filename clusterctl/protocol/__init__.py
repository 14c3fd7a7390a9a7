"""These modules define the messages that travel between processes, and their encoding."""
