"""A client's end of `exec`, `shell`, `debug` and `--port`."""
