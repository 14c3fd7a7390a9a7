"""The Python interface: `Cluster`, its handles, and how a call is pickled and sent."""
