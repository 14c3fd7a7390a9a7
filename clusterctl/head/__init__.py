"""The head is the daemon that owns the state folder, runs the core, and talks to every node and client."""
