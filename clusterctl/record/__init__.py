"""What is on the head's disk. It can be read with no head running."""
