"""Jobs from the command line: submitting them, and what `retry` and `--cache` may keep."""
