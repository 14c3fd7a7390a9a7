"""A client submits work and reads results, by asking the head."""
