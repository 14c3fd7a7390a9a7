"""Importing this registers the joblib backend "clusterctl"."""

import clusterctl.integrations.joblib  # noqa: F401

__all__: list[str] = []
