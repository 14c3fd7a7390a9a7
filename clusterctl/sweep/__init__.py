"""These modules turn tables, grids and items into each task's arguments or command. None of them needs a cluster."""
