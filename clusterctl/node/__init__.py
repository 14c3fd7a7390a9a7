"""The node daemon: runners, the value store, peers and workspaces of one host."""
