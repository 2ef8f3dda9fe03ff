"""`isend` and `irecv` for torch's tensors."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from torch import Tensor

from groupcomm.errors import CollectiveMismatch, MembershipChanged, PeerLost
from groupcomm.integration import GroupHandle
from groupcomm.torch.backend.staging import HostStaging
from groupcomm.torch.backend.work import Work


class PointToPoint:
    """Posts the calls. As on Gloo, the loss of a peer is raised by `wait`.

    `translate` gives the error that the program is to get for that.
    """

    def __init__(
        self,
        handle: GroupHandle,
        stage: Callable[[], HostStaging],
        translate: Callable[[PeerLost], Exception],
    ) -> None:
        self._handle, self._stage, self._translate = handle, stage, translate
        self._sends: set[Future[Any]] = set()
        self._receives: dict[Future[Any], str | None] = {}  # with the sender, if one is named

    def send(self, tensor: Tensor, rank: int, tag: int) -> Work:
        """Start to send the tensor."""
        sent = self._post(self._handle.post_send, self._stage().read(tensor), rank, tag)
        self._sends.add(sent)
        sent.add_done_callback(self._sends.discard)
        return Work([tensor], sent, lambda: None, translate=self._translate)

    def receive(self, tensor: Tensor, rank: int | None, tag: int) -> Work:
        """Start to receive into the tensor, with no `rank` from any other task."""
        view, task = self._handle.view, self._handle.task
        sources = [name for name in view.names if name != task] if rank is None else [rank]
        posted, message = self._post(self._handle.post_receive, sources, tag), Future[Any]()
        self._receives[message] = None if rank is None else view.names[rank]
        message.add_done_callback(self._receives.pop)

        def pass_on(_: object) -> None:
            with suppress(InvalidStateError):  # it was interrupted
                if error := posted.exception():
                    message.set_exception(error)
                else:
                    message.set_result(posted.result())

        posted.add_done_callback(pass_on)

        def finish() -> None:
            name, value = message.result()
            if (value.dtype, value.numel()) != (tensor.dtype, tensor.numel()):
                raise CollectiveMismatch(
                    f"{name} sent {value.dtype}{list(value.shape)} with tag {tag}, "
                    f"but it is received into {tensor.dtype}{list(tensor.shape)}"
                )
            tensor.data.copy_(value.view(tensor.shape))

        def note_source(work: Work) -> None:
            if not message.exception():
                work.source = view.ranks[message.result()[0]]

        return Work([tensor], message, finish, note_source, self._translate)

    def interrupt(self, error: MembershipChanged) -> None:
        """Fail the receives under way. One from a lost task ends by itself, and may succeed."""
        for message, sender in self._receives.copy().items():
            if sender not in error.lost:
                with suppress(InvalidStateError):
                    message.set_exception(error)

    def finish_sending(self) -> None:
        """Wait until every send has ended."""
        wait(self._sends.copy())

    def _post(self, post: Callable[..., Future[Any]], *arguments: Any) -> Future[Any]:
        try:
            return post(*arguments)
        except PeerLost as lost:
            failed: Future[Any] = Future()
            failed.set_exception(lost)
            return failed
