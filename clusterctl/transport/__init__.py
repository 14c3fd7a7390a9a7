"""Carries messages and blobs between processes. No other package imports ZeroMQ."""
