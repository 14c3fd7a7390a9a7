"""Pickling objects so that they mean in a runner what they meant in a client. Daemons never use this package.

pickler, unpickling     cloudpickle, with what it refuses or changes; loading what any release has stored
script, versions        the script's globals in a runner, and when one is replaced
settings, modules       what a script has set in the project's own modules
fingerprints, contents  whether a function must be pickled again
generators, sharing     random generators; the locks and queues of `multiprocessing`
startup, children       what a forked worker would inherit, and what the processes that a call spawns do
"""
