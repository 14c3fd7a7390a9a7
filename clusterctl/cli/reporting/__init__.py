"""What the record and the head say about jobs, and how it is shown."""
