"""A folder for the `PYTHONPATH` of a task's child processes, which therefore holds only their `sitecustomize`."""
