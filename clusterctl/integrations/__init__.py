"""Adapters for other tools. They use only what is public: `clusterctl.__all__` and the command line."""
