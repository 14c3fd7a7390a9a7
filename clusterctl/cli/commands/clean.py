"""The `clean` command."""

import time
from typing import Annotated

from clusterctl.admin import cleaning
from clusterctl.base.units import format_size, parse_moment
from clusterctl.cli.declaring import option
from clusterctl.cli.shared_flags import ClusterName, Json
from clusterctl.cli.views import terminal
from clusterctl.cli.views.terminal import counted
from clusterctl.cli.views.wording import first_few
from clusterctl.client.address import HeadAddress

_NAMED = 10


def clean(
    older_than: Annotated[
        str, option("--older-than TIME", "An age such as 7d or 0, or a date. By default 30d.")
    ] = "30d",
    dry_run: Annotated[bool, option("--dry-run", "Say what would go, and remove nothing.")] = False,
    cluster: ClusterName = None,
    json: Json = False,
) -> None:
    """Remove old jobs, the records of private clusters, and caches.

    A job goes with its values and logs, as with `rm`. The files that jobs have written stay.

    $ clusterctl clean --dry-run
    $ clusterctl clean --older-than 7d
    """
    address = HeadAddress.named(cluster)
    if cluster is not None:
        address.check_exists()
    swept = cleaning.clean(address, parse_moment(older_than, "--older-than", time.time()), dry_run)
    total = swept.job_bytes + swept.record_bytes + swept.cache_bytes
    if json:
        terminal.print_json({"dry_run": dry_run, "bytes": total, **swept._asdict()})
        return
    rows = [
        [counted(len(swept.jobs), "job"), format_size(swept.job_bytes), _some(swept.jobs)],
        [counted(len(swept.records), "private cluster"), format_size(swept.record_bytes), _some(swept.records)],
        ["caches", format_size(swept.cache_bytes), ""],
    ]
    print("\n".join(terminal.table(["WHAT", "SIZE", "WHICH"], rows, right=["SIZE"])))
    print(f"{'would free' if dry_run else 'freed'} {format_size(total)}")
    if swept.uncollected:
        terminal.notice(f"these jobs stay, since only the head has some of their outputs: {_some(swept.uncollected)}")


def _some(names: list[int] | list[str]) -> str:
    return first_few(names, _NAMED, ", ...")
