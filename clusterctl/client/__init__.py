"""Asking the head: what the command line and the Python interface both stand on.

address       where a head is: here, on another machine, or (`task_address`) as a task's node has it
connection    the one thread that talks to it; `blobs` moves large values beside that
api           `Client`, with a method for each question; `failures` and `fields` put the answers in users' terms
job_writer    opening a job, sending its calls and sealing it; `options` checks a task's options
deliveries    outputs that wait at a head elsewhere; `arrivals` orders their landings, and `attendant` starts them
"""
