"""The side that submits work and reads results."""
