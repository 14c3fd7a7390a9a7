"""What follows a job from its submitter: the project's files, the Python and the packages."""
