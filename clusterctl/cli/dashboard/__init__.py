"""The dashboard is `status --watch` on a terminal."""
