"""The submission of a job from the command line: its plan, turned into specs and calls.

Such a job is kept by the cluster, and starts only once it is sealed. So a mistake in the last row, or a Ctrl-C on the
way, leaves nothing running: the job is dropped (`kept_job`).

Calls are sent as they are made, since there may be a million. Their specs follow them, because only after the last call
is it known which files the tasks have. The two kinds of job whose calls start at once must send specs first, and they
are in `nesting.py` and `streaming.py`.

The function is never imported here, where it may lack its packages or a GPU. A runner imports and describes it, and
goes on to serve the job if it can, so that a slow import is paid for once.
"""

import contextlib
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from clusterctl.base.files import current_umask
from clusterctl.base.limits import BATCH_CALLS, KILL_GRACE_SECONDS, TASKS_PER_JOB
from clusterctl.batch.nesting import ChildWriter, TaskClient, as_opened_here, in_own_folder
from clusterctl.batch.provenance import AsSubmitted, with_provenance
from clusterctl.batch.reuse import ReusableResults, bulk_digest, is_code
from clusterctl.client.api import Client
from clusterctl.client.job_writer import JobWriter, call_key, opening
from clusterctl.data.outputs import anchored
from clusterctl.data.project import is_personal
from clusterctl.environments.variables import entries_of, following, for_hosts, is_of_the_machine, values_in
from clusterctl.errors import ClusterError, ClusterUnavailable, InvalidRequest
from clusterctl.protocol.answers import Ok
from clusterctl.protocol.client import (
    GetStatus,
    JobStatus,
    Located,
    OpenJob,
    RunAtOnce,
    Status,
)
from clusterctl.protocol.codec import pack, packer
from clusterctl.protocol.ids import handle_text, task_id
from clusterctl.protocol.software import GetInstalling
from clusterctl.protocol.stored import (
    ALIAS,
    COMMAND,
    DESCRIBE,
    INTO,
    NO_SYNC,
    SLOT_MARK,
    TARGET,
    Call,
    Ending,
    Environment,
    Error,
    File,
    Options,
    Output,
    Spec,
)
from clusterctl.shipping import files
from clusterctl.shipping.interpreters import commands_interpreter, functions_interpreter
from clusterctl.shipping.software import SyncOptions, provide, recipe_for, with_own_code
from clusterctl.sweep.binding import Binding
from clusterctl.sweep.plan import JobPlan, Planned
from clusterctl.sweep.request import ALL_NODES, TORCHRUN, Request
from clusterctl.sweep.sources import Source
from clusterctl.trees.entries import Block, files_in
from clusterctl.trees.fetch import Unavailable
from clusterctl.trees.scan import Scanner

if TYPE_CHECKING:
    from clusterctl.batch.cache import CacheKeys

# Past this, the user is told what the wait is for.
_IMPORT_SECONDS = 8.0
_PERSONAL = "{} is no project, so hosts have only the files right in it, and what arguments and --send name"
_Variant = tuple[tuple[str, ...], str]  # Tasks that differ in their variables or their `into` differ in their specs.
_GUARD_ADVICE = 'Put what should run only as a script under `if __name__ == "__main__":`.'


@contextlib.contextmanager
def kept_job(client: Client, question: OpenJob) -> Iterator[JobWriter]:
    """Open a job for the block to fill. If the block raises, the job is dropped and nothing has run."""
    question = as_opened_here(client, question)
    job = ChildWriter(client, question) if isinstance(client, TaskClient) else JobWriter(client.connection, question)
    client.connection.listen(job)
    try:
        yield job
    except BaseException:
        with contextlib.suppress(ClusterError, TimeoutError):  # It ends with this process in any case.
            job.seal(abandon=True, timeout=KILL_GRACE_SECONDS)
        raise


class Submission:
    """A plan on its way to a cluster. Making one checks the function and every row, and uploads the project."""

    def __init__(
        self,
        client: Client,
        plan: JobPlan,
        stdin: Callable[[], Iterable[bytes]] = tuple,
        secrets: Sequence[str] = (),
        like: JobStatus | None = None,
    ) -> None:
        """`stdin` gives the data for a request with --stdin, and `secrets` has each of its secrets as NAME=VALUE.

        It has the code, files and packages of the job that it is `like`.
        """
        self._earlier = like and AsSubmitted(client, like)
        self._secrets = secrets
        self._client = client
        self._plan = plan
        self._reusable: ReusableResults | None = None
        self.size = 0
        self.request = request = plan.request._replace(away=client.address.is_remote)
        self._sends: set[str] = set()  # The tasks' own files, which a head on another machine needs.
        self._outputs: set[Output] = set()
        if request.name and client.daemon(request.name).known:
            raise InvalidRequest(f"--name {request.name}: a node has that name\nChoose another.")
        if request.is_command:
            self._python = commands_interpreter(request.words, request.sync != NO_SYNC and not request.requirements)
        else:
            self._python = functions_interpreter()
        self._host = client if isinstance(client, TaskClient) and client.is_on_host else None
        self._described = ""  # The function's signature, as JSON.
        self.spec = self._inherited_spec(self._host) if self._host else self._spec(stdin)
        self._binding = self._bind() if request.target and not plan.is_empty else None
        self._cache_keys = self._prepare_for_reuse()

    def tasks(self) -> Iterator[Planned]:
        return self._tasks_of(self._plan, self._binding)

    def _tasks_of(self, plan: JobPlan, binding: Binding | None) -> Iterator[Planned]:
        tasks = plan.tasks(binding, len(self.spec.ranks))
        return (task._replace(invocation=in_own_folder(task.invocation)) for task in tasks) if self._host else tasks

    def reuse(self, retried: JobStatus, *, fresh: bool) -> ReusableResults:
        """Look for the results of a job that need not be made again. If `fresh`, none is kept or cached."""
        self.spec = self.spec._replace(takes_cached=self.spec.takes_cached and not fresh)
        kept_from = None if fresh or self.request.cache else retried  # The cache knows better.
        self._reusable = ReusableResults(self._client, self._plan, self.spec, self.request, kept_from)
        return self._reusable

    def _prepare_for_reuse(self) -> "CacheKeys | None":
        """Say what a later `retry` or `--cache` is to compare."""
        request = self.request
        self.request = request._replace(digest=bulk_digest(request))
        compared = [
            path for path in self._plan.named.shared_inputs(awaited=self._plan.may_lack_inputs) if not is_code(path)
        ]
        self.spec = self.spec._replace(compared=compared)
        if not request.cache:
            return None
        from clusterctl.batch.cache import CacheKeys

        keys, environment = CacheKeys(self.request), self.spec.environment
        facts = keys.facts(self._python, [*environment.inherited, *environment.variables, *self._secrets])
        # A function is imported anew for each task, in a process of its own, so that all of it is traced.
        options = self.spec.options._replace(fresh=self.spec.options.fresh or not request.is_command)
        self.spec = self.spec._replace(facts=facts, takes_cached=True, options=options, described=0)
        return keys

    def send(self, what: str = "", on_end: Ending | None = None) -> JobWriter:
        """Open the job and give it all its calls, for the caller to seal."""
        tasks = self.tasks()
        first = list(itertools.islice(tasks, BATCH_CALLS))  # What is wrong with them all should not use up an id.
        question = opening(
            what or self._plan.what, kept=True, name=self.request.name, request=pack(self.request), specs=[self.spec]
        )
        question = question._replace(after=self.request.after, on_end=on_end, secrets=self._secrets)
        with kept_job(self._client, question) as job:
            # A process takes some variables only as it starts, so tasks that differ in them need runners of their own.
            specs: defaultdict[_Variant, int] = defaultdict(job.new_spec_id)
            specs[_variant(first[0]) if first else ((), "")] = job.new_spec_id()
            alias = Spec(job.new_spec_id(), ALIAS, self.spec.name)  # For the tasks that share another's outcome.
            calls = self._calls(itertools.chain(first, tasks), specs, alias.id)
            if isinstance(job, ChildWriter):  # Children start as they come, so they must follow their specs.
                children = list(calls)
                self._send_specs(job, specs)
                job.send_all(children)
            else:
                job.send_all(calls)
                self._send_specs(job, specs)
                job.send(alias)
        return job

    def _send_specs(self, job: JobWriter, ids: Mapping[_Variant, int]) -> None:
        spec = self._with_data(self._with_own_files(self.spec))
        if len(ids) > 1:  # Otherwise an idle runner would be left for each value, with all its memory.
            spec = spec._replace(options=spec.options._replace(fresh=True))
        for variant, id in ids.items():
            job.send(_varied(spec, variant)._replace(id=id))

    def open_live(self) -> JobWriter:
        """Open a job whose calls start as they come, each from `task_for`."""
        client, request = self._client, self.request
        self.spec = self._with_data(self.spec)
        question = opening(self._plan.what, kept=False, name=request.name, request=pack(request), specs=[self.spec])
        question = question._replace(secrets=self._secrets)
        job = JobWriter(client.connection, as_opened_here(client, question))
        client.connection.listen(job)
        return job

    def task_for(self, row: Source, number: int) -> tuple[Planned, Spec, list[int]]:
        """Check a row of a stream, and give its task with the spec and the handles that it needs."""
        plan = JobPlan(self.request, row, number)
        binding = plan.bind(self._described, self._resolve) if self._binding else None
        [task] = self._tasks_of(plan, binding)
        if self.request.away:  # The job's copies have these files as they were when it began.
            task = task._replace(invocation=task.invocation._replace(awaits=list(map(Output, task.invocation.sends))))
        self._sends, self._outputs = set(), set()
        self._note_files(task)
        spec = self._with_own_files(self.spec)
        if task.variables or task.into:
            spec = _varied(spec, _variant(task))._replace(options=spec.options._replace(fresh=True))
        return task, spec, _handles(binding)

    def _note_files(self, task: Planned) -> None:
        if not self.spec.files and (task.invocation.outputs or task.invocation.sends):
            self.spec = self.spec._replace(files=True)
        if self.request.away:
            self._sends.update(task.invocation.sends)
        if task.invocation.outputs:
            self._outputs.update(anchored(task.invocation.outputs, self.request.folder))

    def _with_own_files(self, spec: Spec) -> Spec:
        needed = list(map(Output, self._sends))
        return spec._replace(taken=files.own_files(self._client, self.request.folder, self._outputs, needed))

    def _with_data(self, spec: Spec) -> Spec:
        client, request = self._client, self.request
        if not request.away:
            return spec
        data = [each._replace(tree=files.data_set(client, each.path)) for each in request.data]
        return spec._replace(data=data, builds_on=sorted(client.deliveries.builds_on))

    def _calls(self, tasks: Iterable[Planned], specs: Mapping[_Variant, int], alias: int) -> Iterator[Call]:
        handles = _handles(self._binding)
        sharing, reusable = self.request.options.pure and not self.request.gang, self._reusable
        firsts: dict[bytes, int] = {}
        pack = packer()
        for task in map(self._cache_keys.with_digest, tasks) if self._cache_keys else tasks:
            self.size += 1
            payload = pack(task.invocation)
            earlier = reusable.take(task) if reusable else None
            if sharing and not earlier:  # Equal as bytes, since as values 1 would pass for 1.0.
                first = firsts.setdefault(call_key(specs[_variant(task)], payload), self.size)
                earlier = task_id(0, first) if first != self.size else None
            if earlier:
                yield Call(alias, b"%d" % earlier, (), task.label)
                continue
            self._note_files(task)
            yield Call(specs[_variant(task)], payload, handles, task.label)

    def _spec(self, stdin: Callable[[], Iterable[bytes]]) -> Spec:
        request = self.request
        environment = Environment(
            request.folder,
            variables=self._plan.variables,
            sends=request.sends,
            umask=current_umask(),
            eager=request.eager,
            inherited=following(request.away, request.clean_env),
        )
        if any(output.role == INTO for output in request.extras):  # Each task's spec has the real one.
            environment = environment._replace(into=request.folder)
        named = self._plan.named.shared()
        code, modules = "", []
        if request.target:
            code, file = _locate(request.target, request.folder)
            folders = [os.path.dirname(file)] if file and code.startswith("/") else []
            environment = environment._replace(path=list(dict.fromkeys([*folders, request.folder])))
            modules = [file] if file else []
        environment, alone = with_own_code(environment, self._python, request.sync)
        modules += alone
        client, landed = self._client, []
        if request.away:  # What the jobs before it have landed here is taken as it is here.
            landed = [client.deliveries.landed(job.id) for job in client.lineage(request.after)]
        awaited = [path for each in landed for path in client.deliveries.landed_paths(each) if os.path.isfile(path)]
        data, frozen = [each.path for each in request.data], self._frozen_stdin(stdin)
        environment = files.snapshot(client, environment, modules, named=[*named, *awaited], data=data, stdin=frozen)
        if self._earlier:
            environment, self.request = self._earlier.files(environment), self._earlier.request(self.request)
        else:
            self.request = with_provenance(self.request, environment)
        if environment.data and is_personal(request.folder):
            client.notify(_PERSONAL.format(request.folder))
        environment = environment._replace(software=self._provide(environment))
        spec = self._plain_spec(code, environment, request.options)
        spec = spec._replace(files=bool(request.data), watched=any(output.role != INTO for output in request.extras))
        return spec._replace(named=named, data=request.data, landed=landed)

    def _inherited_spec(self, host: TaskClient) -> Spec:
        environment = host.inherited_environment(self._plan.variables)
        return self._plain_spec("", environment, self.request.options._replace(on=host.node))

    def _plain_spec(self, code: str, environment: Environment, options: Options) -> Spec:
        request = self.request
        if self._plan.template.uses_slots:  # A limit keeps tasks from being sent ahead, when they would have no slot.
            code = SLOT_MARK
            options = options._replace(max_parallel=options.max_parallel or TASKS_PER_JOB)
        kind, name = (TARGET, request.target) if request.target else (COMMAND, self._plan.what)
        return Spec(
            0,
            kind,
            name,
            os.fsencode(code),
            environment,
            options,
            ranks=_ranks(self._client, request),
            secrets=request.secrets,
        )

    def _provide(self, environment: Environment) -> str:
        request, on = self.request, self.request.options.on
        asked = SyncOptions(request.sync, request.requirements)
        recipe = recipe_for(self._python, environment, asked, is_command=request.is_command)
        software = self._earlier.software(recipe) if self._earlier else ""
        node = on if isinstance(on, str) else ""
        software = software or provide(self._client, recipe, environment, self._client.notify, node)
        python = recipe.interpreter.prefix, recipe.interpreter.version, recipe.mode, recipe.requirements and software
        variables = entries_of(values_in(for_hosts(environment.inherited)))
        if environment.data and request.is_command:
            self._name_withheld(environment)
        self.request = request._replace(environment=call_key(0, pack((python, variables))).hex())
        return software

    def _name_withheld(self, environment: Environment) -> None:
        """A shell takes a variable that it lacks for an empty one, and the command may well succeed."""
        used = set(re.findall(r"\$\{?(\w+)", " ".join(self.request.words)))
        used -= {*values_in(environment.variables), *self.request.secrets}
        if names := [name for name in for_hosts(environment.inherited) if name in used and not is_of_the_machine(name)]:
            self._client.notify(f"hosts will not have your {', '.join(names)}. Add it with --env or --secret.")

    def _frozen_stdin(self, stdin: Callable[[], Iterable[bytes]]) -> Sequence[File]:
        """List the data of --stdin, which is stored so that every attempt, and a retry, reads the same."""
        if (tree := self.request.stdin) is None:
            return ()
        try:
            if tree:
                self._client.connection.offer(Scanner(), [tree])
            else:
                tree = files.stream(self._client, stdin())
                self.request = self.request._replace(stdin=tree)
            return files_in(next(self._client.connection.fetch([Block(tree)])))
        except Unavailable:
            raise InvalidRequest("the job's stdin is no longer kept\nSubmit it again with --stdin.") from None

    def _bind(self) -> Binding:
        self._described = self._signature()
        binding = self._plan.bind(self._described, self._resolve)
        for notice in binding.notices:
            self._client.notify(notice)
        return binding

    def _resolve(self, text: str) -> str:
        """Look up a handle. `@last` or a name could mean another at a retry, so the request keeps its id."""
        handle, typed = self._client.handle_of(self._client.find(text)), f"@{text}"
        words = [
            word.removesuffix(typed) + f"@{handle_text(handle)}" if typed in (word, word.partition("=")[2]) else word
            for word in self.request.words
        ]
        self.request = self.request._replace(words=words)
        return str(handle)

    def _signature(self) -> str:
        """Have a runner import the function and describe its parameters."""
        spec, on, connection = self.spec, self.request.options.on, self._client.connection
        node = on if isinstance(on, str) else ""
        environment = _with_variables(spec.environment, self._plan.first_variables())._replace(into="")
        describe = Spec(0, DESCRIBE, spec.name, spec.code, environment, named=spec.named, secrets=self._secrets)
        describe = describe._replace(described=int.from_bytes(os.urandom(7)))
        if (
            self._plan.template.data_in_variables
        ):  # The import may read them, unless earlier jobs have yet to make them.
            describe = describe._replace(data=self._with_data(spec).data, files=not self.request.after)
        if not self.request.after:  # Otherwise the import may read files that the earlier jobs have yet to write.
            self.spec = spec._replace(described=describe.described)
        reply = connection.begin(RunAtOnce(describe, node))
        answer, said = None, ""
        while answer is None:
            try:
                answer = reply.get(_IMPORT_SECONDS)
            except TimeoutError:
                progress = connection.ask(GetInstalling(spec.environment.software), Ok).text
                news = progress or f"waiting for a node to import {spec.name}"
                if news != said:
                    self._client.notify(news)
                    said = news
        if isinstance(answer, Error):
            doing = "" if answer.kind == "invalid" else f"cannot import {spec.name}: "
            advice = _GUARD_ADVICE if answer.type == "SystemExit" else ""
            problem = "\n".join(filter(None, (doing + answer.message, answer.traceback.rstrip(), advice)))
            raise (ClusterUnavailable if answer.kind in ("unavailable", "lost") else InvalidRequest)(problem)
        assert isinstance(answer, Located)
        return str(json.loads(answer.value.data))


def _ranks(client: Client, request: Request) -> Sequence[int | str]:
    """Give the worker or the node of each rank of a gang."""
    gang = request.gang
    if not gang:
        return ()
    nodes = client.connection.ask(GetStatus(), Status).nodes
    healthy = [node for node in nodes if node.state in ("healthy", "idle")]
    if gang == TORCHRUN and (unsure := [node.name for node in healthy if node.cards is None]):
        raise ClusterUnavailable(f"{TORCHRUN}: nvidia-smi has yet to answer on {', '.join(unsure)}\nTry again soon.")
    if not healthy:
        raise ClusterUnavailable(f"{gang}: the cluster has no healthy node\n`{client.command('status')}` shows why.")
    for node in nodes:
        if node not in healthy:
            client.notify(f"{node.name} is {node.state}, so the gang leaves it out")
    if gang == ALL_NODES:
        return [node.name for node in healthy]
    cpus = request.options.cpus  # A rank that takes several workers leaves room for fewer.
    ranks: list[int | str] = []
    for node in healthy:
        if gang == TORCHRUN and node.cards:
            ranks += [node.name] * len(node.cards)
        else:
            ranks += [worker.number for worker in node.workers[: max(1, len(node.workers) - cpus + 1) : cpus]]
    return ranks


def _variant(task: Planned) -> _Variant:
    return task.variables, task.into


def _varied(spec: Spec, variant: _Variant) -> Spec:
    variables, into = variant
    return spec._replace(environment=_with_variables(spec.environment, variables)._replace(into=into))


def _handles(binding: Binding | None) -> list[int]:
    return [int(handle) for handle in binding.handles] if binding else []


def _with_variables(environment: Environment, variables: Sequence[str]) -> Environment:
    return environment._replace(variables=[*environment.variables, *variables]) if variables else environment


def _locate(target: str, folder: str) -> tuple[str, str | None]:
    """Say how a runner is to find the function, and its file if that is on this machine."""
    home, _, function = target.rpartition(":")
    if home.endswith(".py"):
        if not os.path.isfile(file := os.path.abspath(os.path.expanduser(home))):
            raise InvalidRequest(f"{target}: there is no file {home}")
        return f"{file}:{function}", file
    stem = os.path.join(folder, *home.split("."))
    return target, next(filter(os.path.isfile, (f"{stem}.py", os.path.join(stem, "__init__.py"))), None)
