"""This turns a Python function, its arguments and its options into a spec and a call."""

import contextlib
import functools
import pickle
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from clusterctl.base.limits import INLINE_BYTES, LARGE_FUNCTIONS_KEPT
from clusterctl.client import dask
from clusterctl.client.arguments import ArgumentStore
from clusterctl.client.call_files import Fingerprints, filled, named_files
from clusterctl.client.environment import Tracker
from clusterctl.client.futures import ClientJob, Round
from clusterctl.client.handles import Handle, PerWorker
from clusterctl.client.inputs import data_set, own_files
from clusterctl.client.jobs import call_key
from clusterctl.client.options import Surroundings
from clusterctl.client.pickling import CarriesCode, Packing, failing
from clusterctl.data import values
from clusterctl.data.outputs import anchored
from clusterctl.errors import ClusterError
from clusterctl.protocol.client import GetStatus, Status
from clusterctl.protocol.node import Forget
from clusterctl.protocol.stored import (
    CALL,
    EACH,
    PACK,
    PUT,
    REQUIRED,
    Call,
    DataSet,
    Environment,
    Invocation,
    Options,
    Output,
    Spec,
)
from clusterctl.serialization.contents import is_numeric_array
from clusterctl.serialization.fingerprints import ATOMS, Fingerprint

# The head forgets a spec that is not among this many last used, once its tasks are gone.
SPECS_KEPT = 256
# Large arguments wait on the head's disk and not in its memory, so they fill the queue this many times more slowly.
_DISK_TO_MEMORY = 16
_MOST_MISSES = 16


class KnownFunction(NamedTuple):
    """This function need not be pickled again."""

    function: object
    options: Options
    fingerprint: Fingerprint
    environment: Environment
    spec: int
    definition: Spec
    inputs: dict[int, Handle[Any]]  # A large function is stored, and is an input of each of its calls.


class Submitter:
    """This pickles a client's calls, from any thread, and defines each spec once."""

    def __init__(self, job: ClientJob, tracker: Tracker) -> None:
        self.arguments = ArgumentStore(job, self._submit_put)
        self.lent: list[object] = []  # Runners may borrow these from this process for as long as the client lasts.
        self._job = job
        self._tracker = tracker
        self._varied = functools.lru_cache(SPECS_KEPT)(lambda around, _: tracker.varied(around))
        self._fingerprints = Fingerprints()
        self._data_trees: dict[DataSet, str] = {}
        self._lock = threading.RLock()
        self._specs: dict[Spec, int] = {}
        self._known: dict[int, KnownFunction] = {}  # The key is the function's identity.
        self._misses: Counter[object] = Counter()  # This counts, by code, the calls since one of a known function.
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
            idle = not self._job.pending
            tracker = self._tracker_for(around) if around else self._tracker
            environment = tracker.current(idle)
            if initializer:
                environment = environment._replace(initializer=environment.initializer + initializer)
            known = self._known.get(id(function))
            if known and known.options is options and known.environment is environment and known.fingerprint.matches():
                if known.fingerprint.contents:
                    self._misses.pop(_code_of(function), 0)
                given = (*args, *kwargs.values()) if kwargs else args
                plain = ATOMS.issuperset(map(type, given)) or all(_is_plain(each, known) for each in given)
                if plain and (around or environment.data):
                    plain = not (around or named_files(given, environment.folder))
                if plain and not options.pure and len(payload := pickle.dumps((args, kwargs), 5)) <= INLINE_BYTES:
                    call = Call(known.spec, payload, tuple(known.inputs) if known.inputs else ())
                    return self._job.submit(call, options.outputs or 1, 0, round)
            else:
                known = None
            spec, payload, packing = self._pack_call(function, args, kwargs, options, environment, known)
            spec = self._with_files(spec, packing, function, args, kwargs, around)
            call = Call(
                known.spec if known and spec is known.definition else self._define(spec), payload, tuple(packing.inputs)
            )
            if options.pure and round is None:
                handles = self._shared(call, options.outputs or 1, packing)
            else:
                handles = self._job.submit(call, options.outputs or 1, packing.stored_bytes // _DISK_TO_MEMORY, round)
            if packing.lent:
                handles[0]._lent = packing.lent
            return handles

    def expect_many(self, function: object) -> None:
        """Look into a function's containers at its next call, even if that has lately been in vain."""
        with self._lock:
            self._misses.pop(_code_of(function), 0)

    def known(self, function: object, options: Options) -> KnownFunction | None:
        """Give the function as it has just been submitted, if further calls need only their arguments."""
        with self._lock:
            known = self._known.get(id(function))
            is_current = known and known.environment is self._tracker.current(idle=False)
            return known if known and is_current and known.options is options and known.fingerprint.matches() else None

    def call_known(self, known: KnownFunction, payloads: Iterable[bytes], in_chunks: bool) -> list[Handle[Any]]:
        """Call a function as it was when it became known. Chunks have a spec of their own, and so their own pace."""
        spec, inputs = known.definition, tuple(known.inputs)
        with self._lock:
            id = self._define(spec._replace(name=f"{spec.name}, in chunks") if in_chunks else spec)
            return [self._job.submit(Call(id, payload, inputs))[0] for payload in payloads]

    def names_files(self, calls: Iterable[Sequence[object]]) -> bool:
        """Say whether the arguments of any of the calls name a file that some node may lack."""
        environment = self._tracker.current(idle=False)
        return bool(environment.data) and any(named_files(args, environment.folder) for args in calls)

    def expire(self, everything: bool) -> None:
        """Let go of large arguments that no call has taken for a while, or of all and of large functions."""
        self.arguments.expire(everything)
        if everything:
            self._known = {key: known for key, known in self._known.copy().items() if not known.inputs}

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
            packing = Packing(self._job, self.arguments)
            code, payload = self._pickle(packing, function, args, kwargs)
            workers = next((list(group._members) for group in packing.groups if not group._add), present)
            spec = Spec(
                self._job.new_spec_id(),
                CALL,
                _name(function),
                code,
                self._tracker_for(around).current(not self._job.pending),
                options,
                (),
                workers,
            )
            spec = self._with_files(spec, packing, function, args, kwargs, around)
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
            pickled = packing.whole((workers, builder, args))
            self.lent += packing.lent
            spec = self._define(Spec(0, EACH, _name(builder), ranks=() if elastic else tuple(workers)))
            group = self._job.submit(Call(spec, pickled, tuple(packing.inputs)))[0]
            group._data = tuple(packing.data)
            return PerWorker(group, {worker: member(worker) for worker in workers}, member if elastic else None)

    def _submit_put(self, payload: bytes) -> Handle[Any]:
        with self._lock:
            return self._job.submit(Call(self._define(Spec(0, PUT, "put")), payload))[0]

    def _pack_call(
        self,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        options: Options,
        environment: Environment,
        known: KnownFunction | None,
    ) -> tuple[Spec, bytes, Packing]:
        """A function whose changes can be seen is pickled apart from its arguments, and only once."""
        known = known or self._learn(function, options, environment)
        if known:
            # A function, class or container among the arguments may be one that the function itself refers to.
            with contextlib.suppress(CarriesCode):
                packing = Packing(self._job, self.arguments, apart=True)
                _, payload = self._pickle(packing, None, args, kwargs)
                if not (dask.shuffles_through_disk(packing.modules) or packing.has_any(known.fingerprint.mutable)):
                    packing.inputs |= known.inputs
                    return known.definition, payload, packing
        packing = Packing(self._job, self.arguments)
        code, payload = self._pickle(packing, function, args, kwargs)
        if dask.shuffles_through_disk(packing.modules):
            options = options._replace(on=self._shuffle_node, at_most_once=True, retries=0)
        return Spec(0, CALL, _name(function), code, environment, options), payload, packing

    def _tracker_for(self, around: Surroundings | None) -> Tracker:
        if around is None or not any(around := around._replace(outputs=())):
            return self._tracker
        paths = filter(None, (*around.sends, around.requirements))
        return self._varied(around, tuple(self._fingerprints.of(path, idle=False) for path in paths))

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
        data = DataSet(path, path, self._fingerprints.of(path, not self._job.pending))
        if is_away and data not in self._data_trees:
            self._data_trees[data] = data_set(self._job.client, path)
        return data._replace(tree=self._data_trees[data]) if is_away else data

    @functools.cached_property
    def _shuffle_node(self) -> str:
        """This is the one node whose disk holds the files of Dask's shuffles."""
        nodes = self._job.connection.ask(GetStatus(), Status).nodes
        return max(nodes, key=lambda node: (node.state == "healthy", len(node.workers))).name

    def _pickle(
        self, packing: Packing, function: object, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[bytes, bytes]:
        try:
            return packing.whole(function) if function is not None else b"", packing.arguments(args, kwargs)
        except (ClusterError, CarriesCode):
            raise
        except Exception as error:
            packing.inputs.clear()
            return (payload := failing(error)), payload

    def _learn(self, function: Any, options: Options, environment: Environment) -> KnownFunction | None:
        """Define the function once and for all, if it is fit for that."""
        misses = self._misses
        if len(misses) >= SPECS_KEPT:
            misses.clear()
        misses[code := _code_of(function)] += 1
        # Containers that keep changing are looked into more rarely. A resident value might be one of them.
        is_due = misses[code].bit_count() == 1 or misses[code] % _MOST_MISSES == 0
        if not (fingerprint := Fingerprint.of(function, is_due and not options.resident)):
            return None
        packing, contents = Packing(self._job, self.arguments), fingerprint.contents
        try:
            pickled = packing.whole(function, *fingerprint.watched())
        except ClusterError:
            raise
        except Exception:  # Pickling it with its arguments will report that.
            return None
        if len(self._known) >= SPECS_KEPT:
            self._known.clear()
        elif contents or packing.inputs:
            for key in [key for key, each in self._known.items() if each.fingerprint.contents or each.inputs][
                :-LARGE_FUNCTIONS_KEPT
            ]:
                del self._known[key]
        spec = Spec(0, CALL, _name(function), pickled, environment, options, stateless=True)
        known = KnownFunction(function, options, fingerprint, environment, self._define(spec), spec, packing.inputs)
        self._known[id(function)] = known
        return known

    def _define(self, spec: Spec) -> int:
        id = self._specs.pop(spec, 0)
        if not id:
            self._job.send(spec._replace(id=(id := self._job.new_spec_id())))
        self._specs[spec] = id
        if len(self._specs) > SPECS_KEPT:
            self._job.send(Forget(oldest := self._specs.pop(next(iter(self._specs)))))
            self._known = {key: known for key, known in self._known.items() if known.spec != oldest}
        return id

    def _shared(self, call: Call, outputs: int, packing: Packing) -> list[Handle[Any]]:
        """Equal pure calls share one run, for as long as its handles are referenced and it has not failed."""
        digest = call_key(call.spec, call.payload)
        handles = [handle for n in range(outputs) if (handle := self._pure.get((digest, n))) and not handle._error]
        if len(handles) < outputs:
            handles = self._job.submit(call, outputs, packing.stored_bytes // _DISK_TO_MEMORY)
            self._pure.update({(digest, n): handle for n, handle in enumerate(handles)})
        return handles


def _is_plain(argument: Any, known: KnownFunction) -> bool:
    """Say whether the standard pickler does for an argument, which the function itself must not refer to."""
    if is_numeric_array(argument):
        return argument.nbytes <= INLINE_BYTES and id(argument) not in known.fingerprint.mutable
    return type(argument) in ATOMS


def _code_of(function: object) -> object:
    return getattr(getattr(function, "func", function), "__code__", None)


def _name(function: object) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__qualname__", None)
    return name if isinstance(name, str) else type(function).__qualname__
