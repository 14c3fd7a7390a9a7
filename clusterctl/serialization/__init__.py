"""Pickling for clients and runners, such that an object means there what it meant here. Daemons never import this."""
