"""What follows a job from its submitter: the project's `files`, and the `software` of one of its `interpreters`.

A job from the command line takes them once. For a Python client, the `tracker` takes them again whenever they change,
which `folder_watch` helps it to notice.
"""
