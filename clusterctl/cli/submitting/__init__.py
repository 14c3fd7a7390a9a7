"""From a command line to a job that the head has accepted."""
