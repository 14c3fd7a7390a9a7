"""What a job's code needs around it, and packing that for the nodes that lack it. `builder` explains the whole.

What is there   probe and installations (a Python), distributions, editables, conda, programs, variables
What to send    builder, selection (installed files or wheels), pythons, platforms (what loads where)
Fetching        uv, locks
Keeping         packages, shelf
"""
