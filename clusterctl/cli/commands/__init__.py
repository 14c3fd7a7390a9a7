"""Each command parses its words, asks the client, and hands the answer to a view."""
