"""Decisions only: events and the time go in, messages come out. No socket, clock, thread or file."""
