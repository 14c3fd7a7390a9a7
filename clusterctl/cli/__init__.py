"""The command line parses its words, asks the client, and prints."""
