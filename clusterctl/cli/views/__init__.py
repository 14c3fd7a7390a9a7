"""The views turn what the client gives into text, tables and files."""
