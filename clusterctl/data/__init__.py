"""These modules keep values and project files as bytes on a disk."""
