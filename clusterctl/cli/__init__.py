"""The command line parses its words, asks the client, and prints.

    The program    app, parsing, declaring, defaults (from a project's file), slips, completion, suggestions
    Commands       commands/, with a function for each
    Options        job_flags (what the tasks are), control_flags (how they run), report_flags (where results go),
                   cluster_request, ports, shared_flags
    Running a job  submitting, stdin, interrupts, make, private_clusters, clients
    Showing        views/ (whose `fields` serve tables, JSON and sorting), dashboard/

A task's option is declared in `control_flags`, checked in `client/options.py`, and travels in `Options`
(`protocol/stored.py`). `docs/generate.py` writes the reference and the completions from the declarations.
"""
