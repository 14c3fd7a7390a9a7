"""The core makes the head's decisions about tasks and nodes, and has no socket, clock, thread or file.

Other packages use only `scheduler`, which is its door, and `rows`, which is the plain data that passes through.
"""
