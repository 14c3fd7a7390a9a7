"""These modules run beside the user's code, inside a runner."""
