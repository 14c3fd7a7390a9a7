"""What travels between processes, and the links that carry it."""
