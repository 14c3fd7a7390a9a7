"""These modules find what a job's code needs, and pack it for the nodes that lack it."""
