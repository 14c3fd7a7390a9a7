"""Nodes on hosts that have only sshd and a Python."""

import threading
from pathlib import Path

from clusterctl import processes
from clusterctl.launch.conversation import Conversation, Host
from clusterctl.launch.launcher import Attachment, Ended, LaunchError
from clusterctl.launch.login import Login
from clusterctl.launch.nodefolder import STOP_SECONDS
from clusterctl.launch.runtime import Supplies, supply
from clusterctl.launch.waiting import Errand
from clusterctl.protocol.members import Member

# Together these are how long `down` waits for a host that is out of reach.
LIFELINE_SECONDS = 2.0
STOP_CONNECT_SECONDS = 7
# The longest that the host itself may take to give up on a process, and some to spare.
STOPPED_SECONDS = STOP_SECONDS + processes.UNKILLABLE_SECONDS + 10.0


class SshLauncher:
    """The login that attached the node stays open as its lifeline: it carries the tunnel and tells of an exit."""

    def __init__(self, member: Member, cluster: str, sockets: Path, cache: Path) -> None:
        self.member = member
        self.cluster = cluster
        self.sockets = sockets
        self.cache = cache
        self._node = f"{cluster}-{member.name}"  # Its folder's name on the host.
        self._lifeline: Login | None = None
        self._interrupted = threading.Event()

    def attach(self, attachment: Attachment) -> None:
        self._interrupted.clear()
        errand = Errand(attachment.progress, self._interrupted)
        login = Login(self.member, self.sockets)
        with errand.reporting():
            conversation = login.open(errand, self._node)
            try:
                self._start(login, conversation.start_agent(self.member, self._node), attachment)
            except BaseException:
                login.close()
                raise
        self._drop_lifeline()  # Only now: it may still have worked, and a private node ends with it.
        self._lifeline = login

    def watch(self) -> Ended:
        if not self._lifeline:
            return Ended("there is no connection to the host", exited=False)
        conversation = self._lifeline.conversation
        while "exited" not in conversation.heard:
            if self._interrupted.is_set():
                return Ended("interrupted", exited=False)
            if not conversation.listen():
                words = conversation.last_words()
                self._drop_lifeline()
                return Ended(words, exited=False)
        return Ended(conversation.heard["exited"], exited=True)

    def interrupt(self) -> None:
        self._interrupted.set()

    def stop(self) -> None:
        errand = Errand()
        try:
            with errand.reporting():
                if conversation := self._live_conversation(errand) or self._log_in_to_stop(errand):
                    errand.begin("stopping the node")
                    if survivors := conversation.ask("stop", seconds=STOPPED_SECONDS):
                        raise errand.failure(f"these processes would not end: {', '.join(map(str, survivors))}")
        finally:
            self._drop_lifeline(patient=True)

    def _start(self, login: Login, host: Host, attachment: Attachment) -> None:
        conversation = login.conversation
        supplies = Supplies(host, self.cache)
        runtime = supply(conversation, supplies.runtime(), "sending the runtime")
        wanted = {
            "sending packages": supplies.requirements(self.member.requirements, self.cluster),
            "sending numpy": supplies.numpy(),
        }
        packages = [supply(conversation, bundles, stage) for stage, bundles in wanted.items() if bundles]
        config = attachment.config._replace(head=login.route_to_head(host, attachment.listen), listen=host.address)
        conversation.errand.begin("starting the node")
        self._keep(conversation, runtime)
        conversation.ask(
            "start", config=config._asdict(), replace=attachment.replace, runtime=runtime, packages=packages
        )

    def _keep(self, conversation: Conversation, runtime: str) -> None:
        conversation.ask("keep", runtime=runtime, node=self._node, cluster=self.cluster, name=self.member.name)

    def _live_conversation(self, errand: Errand) -> Conversation | None:
        if not self._lifeline:
            return None
        conversation = self._lifeline.conversation
        conversation.errand = errand
        try:
            conversation.ask("clock", seconds=LIFELINE_SECONDS)
        except LaunchError:
            self._drop_lifeline()
            return None
        return conversation

    def _log_in_to_stop(self, errand: Errand) -> Conversation | None:
        """None if the host has no such node, which even a host without a Python can tell."""
        login = Login(self.member, self.sockets)
        conversation = login.open(errand, self._node, STOP_CONNECT_SECONDS)
        self._lifeline = login
        try:
            host = conversation.start_agent(self.member, self._node)
        except LaunchError:
            if "vacant" in conversation.heard:
                return None
            raise
        if not host.has_node:
            return None
        self._keep(conversation, supply(conversation, Supplies(host, self.cache).runtime(), "sending the runtime"))
        return conversation

    def _drop_lifeline(self, patient: bool = False) -> None:
        if self._lifeline:
            self._lifeline.close(patient)
            self._lifeline = None
