"""The commands that look after a cluster: up, down, doctor, and status with its dashboard."""
