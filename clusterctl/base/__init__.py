"""Processes, files, text, units and limits. Nothing here knows of clusters."""
