"""What runs beside user code, inside a runner."""
