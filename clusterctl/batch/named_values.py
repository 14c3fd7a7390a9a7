"""A value's name is that of a job whose one task shares the value, so whatever takes a job's name finds it."""

from clusterctl.batch.submission import kept_job
from clusterctl.client.api import Client
from clusterctl.client.job_writer import opening
from clusterctl.protocol.codec import pack
from clusterctl.protocol.ids import handle_text, job_of
from clusterctl.protocol.stored import ALIAS, Call, Spec
from clusterctl.sweep.request import Request


def give_name(client: Client, task: int, name: str) -> None:
    """Name the one output of a task. This needs a client that has no job open."""
    question = opening(f"keep {handle_text(task)}", kept=True, name=name, request=pack(Request(names_a_value=True)))
    with kept_job(client, question) as job:
        spec = Spec(job.new_spec_id(), ALIAS, "keep")
        job.send(spec)
        job.send_all([Call(spec.id, b"%d" % task)])
    job.seal([job_of(task)])
