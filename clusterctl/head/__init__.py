"""The head daemon: the loop around the core, and the supervision of nodes."""
