"""These have moved to `sources`."""

from clusterctl.sweep.sources import bounded, read_path

__all__ = ["bounded", "read_path"]
