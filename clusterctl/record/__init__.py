"""The record is the head's SQLite file, which can also be read with no head running."""
