"""These modules touch only the operating system, and know nothing of clusters."""
