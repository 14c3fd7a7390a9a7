"""`up`, `down` and `clean`: the work that needs the state folder."""
