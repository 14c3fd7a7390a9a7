"""From tables, grids and items to the arguments or the command of each task. None of it needs a cluster."""
