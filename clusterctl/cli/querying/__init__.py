"""The commands that look at jobs and values, or change them, once they are submitted."""
