"""Snakemake finds an executor by its package's name, so the wheel has this file under that name.

An editable install gets a copy, which is why it holds nothing that changes.
"""

from clusterctl.integrations.snakemake_executor import Executor, common_settings

__all__ = ["Executor", "common_settings"]
