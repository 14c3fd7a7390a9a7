"""This folder is on the `PYTHONPATH` of a task's child processes, so it holds nothing but their `sitecustomize`."""
