"""Making a spec and a call from a Python function, its arguments and its options.

A call is two pickles. The function, with the settings of the user's modules, goes in a spec that many calls share, and
all of the arguments go in the call's payload. A callable that has state of its own, such as a bound method, counts as
the first argument, so that each call gets its own copy, as in the standard pool.

A call must see the function's globals as they were at its `submit`. Pickling the function each time would do that, but
costs more than the rest of a short call. So it is pickled once, and again only when its fingerprint no longer matches
(`serialization/fingerprints.py`). A function that can have no fingerprint is pickled for each call.
"""

import functools
import itertools
import operator
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from clusterctl.base.limits import INLINE_BYTES, LARGE_FUNCTIONS_KEPT, LEASED_BYTES
from clusterctl.client.job_writer import call_key
from clusterctl.client.options import Surroundings
from clusterctl.data import values
from clusterctl.data.outputs import anchored
from clusterctl.errors import ClusterError, InvalidRequest
from clusterctl.executor.call_files import filled, named_files
from clusterctl.executor.handles import Handle, PerWorker
from clusterctl.executor.job import ClientJob, Round
from clusterctl.executor.large_arguments import ArgumentStore
from clusterctl.executor.ledger import LeasedFunction
from clusterctl.executor.pickling import Packing, failing
from clusterctl.integrations import dask
from clusterctl.protocol.client import GetStatus, Status
from clusterctl.protocol.node import Forget
from clusterctl.protocol.stored import (
    CALL,
    EACH,
    PACK,
    PUT,
    REQUIRED,
    RESIDENT,
    Call,
    DataSet,
    Environment,
    Invocation,
    Options,
    Output,
    Spec,
)
from clusterctl.serialization import settings
from clusterctl.serialization.contents import ATOMS, is_numeric_array
from clusterctl.serialization.fingerprints import Fingerprint, has_own_state
from clusterctl.shipping.files import data_set, own_files
from clusterctl.shipping.folder_watch import FileVersions
from clusterctl.shipping.tracker import Tracker

# The head forgets a spec that is not among this many last used, once its tasks are gone.
SPECS_KEPT = 256
# Large arguments wait on the head's disk and not in its memory, so they fill the queue this many times more slowly.
_DISK_TO_MEMORY = 16
# A leased runner cannot fetch stored globals. So at this use, a function that has some is also pickled with them.
_USE_FOR_LEASING = 32


class SentFunction(NamedTuple):
    """A function as it was pickled. That serves for later calls too, for as long as its fingerprint matches."""

    function: object
    fingerprint: Fingerprint | None
    settings: bytes
    spec: Spec  # This has no id.
    id: int
    taken: Packing
    leased: LeasedFunction | None  # It has this if nothing about it needs the head.
    uses: Iterator[int]

    def is_current(self, settings: bytes, options: Options, environment: Environment) -> bool:
        if (
            self.settings is not settings
            or self.spec.options is not options
            or self.spec.environment is not environment
        ):
            return False
        return self.fingerprint is not None and self.fingerprint.matches()


class CallMaker:
    """Pickles a client's calls, from any thread, and defines each spec once."""

    def __init__(self, job: ClientJob, tracker: Tracker) -> None:
        self.arguments = ArgumentStore(job, self._submit_put)
        self.lent: list[object] = []  # Runners may borrow these from this process for as long as the client lasts.
        self._job = job
        self._tracker = tracker
        self._varied = functools.lru_cache(SPECS_KEPT)(lambda around, _: tracker.varied(around))
        self._versions = FileVersions()
        self._data_trees: dict[DataSet, str] = {}
        self._lock = threading.RLock()
        self._specs: dict[Spec, int] = {}
        self._sent: dict[int, SentFunction] = {}  # The key is the function's identity.
        self._long_settings: tuple[bytes, Handle[Any]] | None = None
        self._pure: weakref.WeakValueDictionary[tuple[bytes, int], Handle[Any]] = weakref.WeakValueDictionary()

    def call(
        self,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        options: Options,
        round: Round | None = None,
        initializer: bytes = b"",
        around: Surroundings | None = None,
    ) -> list[Handle[Any]]:
        """Submit a call. With an `initializer`, it gets a runner that has been prepared by it."""
        with self._lock:
            (args, kwargs), options = self._tracker.placed((args, kwargs), options)
            tracker = self._tracker_for(around) if around else self._tracker
            environment = tracker.current(idle=not self._job.pending)
            if initializer:
                environment = environment._replace(initializer=environment.initializer + initializer)
            sent = self._function(function, options, environment)
            given = (*args, *kwargs.values()) if kwargs else args
            leased = None if around or round else self._leased(sent)
            inline = LEASED_BYTES if leased else INLINE_BYTES
            if sent.fingerprint and not (around or options.pure) and _are_plain(given, sent, inline):
                payload = pickle.dumps((args, kwargs), 5)
                if len(payload) <= inline and not (environment.data and named_files(given, environment.folder)):
                    call = Call(sent.id, payload, tuple(sent.taken.inputs))
                    return self._job.submit(call, options.outputs or 1, round=round, plain=leased)
            spec, payload, packing = self._with_arguments(sent, function, args, kwargs, around, inline)
            call = Call(sent.id if spec is sent.spec else self._define(spec), payload, tuple(packing.inputs))
            if options.pure and round is None:
                handles = self._shared(call, options.outputs or 1, packing)
            else:
                leased = _for_inputs(leased, sent, packing) if leased and spec is sent.spec else None
                stored = packing.stored_bytes // _DISK_TO_MEMORY
                handles = self._job.submit(call, options.outputs or 1, stored, round, leased)
            if packing.lent:
                handles[0]._lent = packing.lent
            return handles

    def function(self, function: object, options: Options) -> SentFunction | None:
        """Give a function as it is now, if its calls need only their arguments."""
        with self._lock:
            sent = self._function(function, options, self._tracker.current(idle=False))
            self.lent += sent.taken.lent
            return sent if sent.function is function and not sent.taken.data else None

    def call_sent(self, sent: SentFunction, calls: Iterable[Sequence[object]]) -> list[Handle[Any]]:
        """Call a function as it was sent, with each of those arguments."""
        handles = []
        with self._lock:
            for args in calls:
                payload = _pickled(packing := Packing(self._job, self.arguments), (args, {}))
                inputs = (*sent.taken.inputs, *packing.inputs)
                leased = None if packing.inputs else self._leased(sent)
                handles += self._job.submit(Call(self._define(sent.spec), payload, inputs), plain=leased)
        return handles

    def call_chunk(self, sent: SentFunction, payload: bytes) -> Handle[Any]:
        """Chunks have a spec of their own, and so their own pace."""
        with self._lock:
            id = self._define(sent.spec._replace(name=f"{sent.spec.name}, in chunks"))
            return self._job.submit(Call(id, payload, tuple(sent.taken.inputs)), plain=self._leased(sent))[0]

    def names_files(self, calls: Iterable[Sequence[object]]) -> bool:
        """Say whether the arguments of any of the calls name a file that some node may lack."""
        environment = self._tracker.current(idle=False)
        if not self._tracker.can_send_files:
            return any(map(self._tracker.needs_placing, calls))
        return bool(environment.data) and any(named_files(args, environment.folder) for args in calls)

    def expire(self, everything: bool) -> None:
        """Let go of large arguments that no call has taken for a while, or of all and of large functions."""
        self.arguments.expire(everything)
        if everything:
            self._sent = {key: sent for key, sent in self._sent.copy().items() if not sent.taken.inputs}
            self._long_settings = None

    def gang(
        self,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        options: Options,
        present: list[int],
        around: Surroundings | None,
    ) -> PerWorker[Any]:
        """Submit a gang on the workers of a per-worker value that it takes, or else on those that are present."""
        with self._lock:
            sent = self._function(function, options, self._tracker_for(around).current(idle=not self._job.pending))
            spec, payload, packing = self._with_arguments(sent, function, args, kwargs, around)
            workers = next((list(group._members) for group in packing.groups if not group._add), present)
            spec = spec._replace(id=self._job.new_spec_id(), ranks=workers)
            self.lent += packing.lent
            self._job.send(spec)
            members: list[Handle[Any]] = []
            try:
                for _ in workers:
                    members += self._job.submit(Call(spec.id, payload, tuple(packing.inputs)))
            except KeyboardInterrupt:  # Part of a gang would wait for the rest for ever.
                self._job.cancel(members, running=True, wait=False)
                raise
            finally:
                self._job.send(Forget(spec.id))
            return self.pack(dict(zip(workers, members, strict=True)))

    def pack(self, members: dict[int, Handle[Any]]) -> PerWorker[Any]:
        with self._lock:
            packing = Packing(self._job, self.arguments)
            inputs = [packing.input_for(member) for member in members.values()]
            spec = self._define(Spec(0, PACK, "pack", ranks=tuple(members)))
            [group] = self._job.submit(Call(spec, b"", inputs))
            return PerWorker(group, members)

    def each(
        self,
        builder: Callable[..., Any],
        args: Sequence[object],
        options: Options,
        workers: list[int],
        elastic: bool,
        around: Surroundings | None,
    ) -> PerWorker[Any]:
        def member(worker: int) -> Handle[Any]:
            own = options._replace(on=worker, resident=True, pure=True)
            return self.call(values.same, (group,), {}, own, around=around and around._replace(outputs=()))[0]

        with self._lock:
            packing = Packing(self._job, self.arguments)
            pickled = packing.pickled((workers, builder, args))
            self.lent += packing.lent
            spec = self._define(Spec(0, EACH, _name(builder), ranks=() if elastic else tuple(workers)))
            group = self._job.submit(Call(spec, pickled, tuple(packing.inputs)))[0]
            group._data = tuple(packing.data)
            return PerWorker(group, {worker: member(worker) for worker in workers}, member if elastic else None)

    def _submit_put(self, payload: bytes) -> Handle[Any]:
        with self._lock:
            return self._job.submit(Call(self._define(Spec(0, PUT, "put")), payload))[0]

    def _function(self, function: Any, options: Options, environment: Environment) -> SentFunction:
        """Pickle a function with the modules' settings. Any other callable is left to travel with its arguments."""
        now, sent = settings.current(), self._sent.get(id(function))
        if sent and sent.is_current(now, options, environment):
            if not sent.leased and next(sent.uses) == _USE_FOR_LEASING:
                return self._with_whole(sent)
            return sent
        name, stateless = _name(function), not has_own_state(function)
        if stateless or _is_closure(function):
            fingerprint = Fingerprint.of(function)
        else:
            function, fingerprint, stateless = operator.call, None, True
        taken = Packing(self._job, self.arguments)
        code = _pickled(taken, (function, self._settings_to_send(now)))
        spec = Spec(0, CALL, name, code, environment, options, stateless=stateless)
        leased = LeasedFunction(spec) if options == Options() and not taken.inputs else None
        sent = SentFunction(function, fingerprint, now, spec, self._define(spec), taken, leased, itertools.count(1))
        if fingerprint and not (taken.lent or taken.data):
            self._remember(sent)
        return sent

    def _with_whole(self, sent: SentFunction) -> SentFunction:
        if sent.spec.options == Options() and not sent.taken.takes_handles and sent.taken.size <= LEASED_BYTES:
            whole = Packing(self._job, self.arguments, inline=2 * LEASED_BYTES)
            code = _pickled(whole, (sent.function, sent.settings))
            if not whole.inputs and sent.fingerprint and sent.fingerprint.matches():
                leased = LeasedFunction(sent.spec._replace(code=code), sent.taken.inputs)
                sent = self._sent[id(sent.function)] = sent._replace(leased=leased)
        return sent

    def _leased(self, sent: SentFunction) -> LeasedFunction | None:
        """Give a function's form for a lease, if its next call may go by one."""
        if self._job.leases.is_wanted and (not sent.spec.environment.data or self._tracker.is_folder_unchanged()):
            return sent.leased
        return None

    def _settings_to_send(self, now: bytes) -> bytes | Handle[Any]:
        if len(now) <= INLINE_BYTES:
            return now
        if not self._long_settings or self._long_settings[0] is not now:
            self._long_settings = now, self.arguments.put(now)
        return self._long_settings[1]

    def _remember(self, sent: SentFunction) -> None:
        def is_large(each: SentFunction) -> bool:
            return bool(each.taken.inputs or (each.fingerprint and each.fingerprint.contents))

        if len(self._sent) >= SPECS_KEPT:
            self._sent.clear()
        elif is_large(sent):
            for key in [key for key, each in self._sent.items() if is_large(each)][:-LARGE_FUNCTIONS_KEPT]:
                del self._sent[key]
        self._sent[id(sent.function)] = sent

    def _with_arguments(
        self,
        sent: SentFunction,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        around: Surroundings | None,
        inline: int = INLINE_BYTES,
    ) -> tuple[Spec, bytes, Packing]:
        """Give a call's spec, its payload, and all that it takes."""
        if not (sent.spec.stateless or _are_plain((*args, *kwargs.values()), sent, 0)):  # They may share an object.
            caller = self._function(operator.call, sent.spec.options, sent.spec.environment)
            sent = caller._replace(spec=caller.spec._replace(name=sent.spec.name))
        spec, packing = sent.spec, Packing(self._job, self.arguments, inline)
        packing.functions += sent.taken.functions
        payload = _pickled(packing, (args if sent.function is function else (function, *args), kwargs))
        packing.include(sent.taken)
        if dask.shuffles_through_disk(packing.modules):
            spec = spec._replace(options=spec.options._replace(on=self._shuffle_node, at_most_once=True, retries=0))
        return self._with_files(spec, packing, function, args, kwargs, around), payload, packing

    def _tracker_for(self, around: Surroundings | None) -> Tracker:
        """Give the client's own tracker, or one for each version of a view's further variables, files and packages."""
        if around is None:
            return self._tracker
        around = around._replace(outputs=())
        if around == Surroundings():
            return self._tracker
        paths = filter(None, (*around.sends, around.requirements))
        return self._varied(around, tuple(self._versions.of(path, idle=not self._job.pending) for path in paths))

    def _with_files(
        self,
        spec: Spec,
        packing: Packing,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        around: Surroundings | None,
    ) -> Spec:
        """Give the spec itself if a call has no files, and otherwise one that names them."""
        if not self._tracker.can_send_files:
            _refuse_files(around, packing)
            return spec
        environment = spec.environment
        outputs = filled(around.outputs, function, args, kwargs) if around and around.outputs else ()
        # Some node may not see the folder, and its copy may be older than these files.
        named = named_files((*args, *kwargs.values()), environment.folder) if environment.data else ()
        awaits = tuple(map(Output, named))
        if not (outputs or awaits or packing.data):
            return spec
        client, landed, taken = self._job.client, [], ""
        if environment.away:  # This comes first, so that whatever lands meanwhile still counts as on its way.
            landed = [client.deliveries.landed(job) for job in sorted({self._job.id, *client.deliveries.builds_on})]
        if not self._tracker.is_private:
            taken = own_files(client, environment.folder, anchored(outputs, environment.folder), awaits)
        return spec._replace(
            files=True,
            watched=any(output.role != REQUIRED for output in outputs),
            invocation=Invocation(outputs=outputs, awaits=tuple(dict.fromkeys(awaits))),
            data=tuple(self._data_set(path, environment.away) for path in packing.data),
            taken=taken,
            landed=tuple(landed),
        )

    def _data_set(self, path: str, is_away: bool) -> DataSet:
        data = DataSet(path, path, self._versions.of(path, idle=not self._job.pending))
        if is_away and data not in self._data_trees:
            self._data_trees[data] = data_set(self._job.client, path)
        return data._replace(tree=self._data_trees[data]) if is_away else data

    @functools.cached_property
    def _shuffle_node(self) -> str:
        """The one node whose disk holds the files of Dask's shuffles."""
        nodes = self._job.connection.ask(GetStatus(), Status).nodes
        return max(nodes, key=lambda node: (node.state == "healthy", len(node.workers))).name

    def _define(self, spec: Spec) -> int:
        """Give a spec's id, and send the spec if the head does not have it."""
        id = self._specs.pop(spec, 0)
        if not id:
            id = self._job.new_spec_id()
            self._job.send(spec._replace(id=id))
        self._specs[spec] = id
        if len(self._specs) > SPECS_KEPT:
            oldest = self._specs.pop(next(iter(self._specs)))
            self._job.send(Forget(oldest))
            self._sent = {key: sent for key, sent in self._sent.items() if sent.id != oldest}
        return id

    def _shared(self, call: Call, outputs: int, packing: Packing) -> list[Handle[Any]]:
        """Equal pure calls share one run, for as long as its handles are referenced and it has not failed."""
        digest = call_key(call.spec, call.payload)
        handles = [handle for n in range(outputs) if (handle := self._pure.get((digest, n))) and not handle._error]
        if len(handles) < outputs:
            handles = self._job.submit(call, outputs, packing.stored_bytes // _DISK_TO_MEMORY)
            self._pure.update({(digest, n): handle for n, handle in enumerate(handles)})
        return handles


def _for_inputs(leased: LeasedFunction, sent: SentFunction, packing: Packing) -> LeasedFunction | None:
    """A call can go by a lease if its arguments have no handle, or just one, of a resident value that is made."""
    handles = [handle for key, handle in packing.inputs.items() if key not in sent.taken.inputs]
    if not handles:
        return leased
    if len(handles) == 1 and (value := handles[0]._value) and value.form == RESIDENT:
        return LeasedFunction(leased.spec, packing.inputs, handles[0]._key)
    return None


def _refuse_files(around: Surroundings | None, packing: Packing) -> None:
    refusal = "a task on a host cannot declare {} for its calls\n{}"
    if around and around.outputs:
        raise InvalidRequest(refusal.format("outputs", "What they write comes home without that."))
    if packing.data:
        raise InvalidRequest(refusal.format("data sets", "Pass the path of the one that it was given."))


def _pickled(packing: Packing, value: object) -> bytes:
    try:
        return packing.pickled(value)
    except ClusterError:
        raise
    except Exception as error:
        packing.inputs.clear()
        return failing(error)


def _is_closure(function: Any) -> bool:
    if type(function) is functools.partial:
        return _is_closure(function.func) and not has_own_state((*function.args, *function.keywords.values()))
    return type(function) is FunctionType


def _are_plain(arguments: Sequence[Any], sent: SentFunction, inline: int) -> bool:
    """Say whether the standard pickler does for the arguments, which the function's closure must not hold."""
    if ATOMS.issuperset(map(type, arguments)):
        return True
    others = (each for each in arguments if type(each) not in ATOMS)
    return sent.spec.stateless and all(
        is_numeric_array(each) and each.nbytes <= inline and each.flags.writeable for each in others
    )


def _name(function: object) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__qualname__
