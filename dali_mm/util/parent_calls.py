"""Has forks call a user's function in the user's own process, whose files, locks and GPU it may need."""

import io
import pickle
import socket
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import torch

from dali_mm.errors import DataError
from dali_mm.util.threads import Thread

_T = TypeVar("_T")
_Call = tuple[int, Hashable, tuple[Any, ...]]
"""The identity of a ``ParentFunction``, the key of the call, and its arguments."""

_SIZE_BYTES = 8
_FULL_MESSAGE_BYTES = 1 << 24
_MAX_KEPT_ERRORS = 256

_functions: "WeakValueDictionary[int, ParentFunction[Any]]" = WeakValueDictionary()
_parent: "_Parent | None" = None


class ParentFunction(Generic[_T]):
    """A function that no ``Fork`` runs itself. Its arguments and its result or error are pickled."""

    def __init__(self, function: Callable[..., _T]) -> None:
        self.function = function
        _functions[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return ParentFunction, (self.function,)

    def __call__(self, key: Hashable, *arguments: Any) -> _T:
        """Returns ``function(key, *arguments)``, which must follow from the key alone."""
        if _parent is None:
            return self.function(key, *arguments)
        answer: _T = _parent.answer((id(self), key, arguments))
        if isinstance(answer, DataError):
            raise DataError(str(answer), answer.reason)
        return answer


def map_calling_together(action: Callable[[Any], _T], values: Sequence[Any]) -> list[_T]:
    """Returns the action's result for each value. In a fork, it sends the calls of all in one request.

    Each request may wait several milliseconds for the parent's GIL. So an action is broken off at a call, and
    begun again once the answer is there.
    """
    return _parent.map(action, values) if _parent else [*map(action, values)]


class CallLine:
    """Connects a fork with its parent. It is made before the fork, and each side then takes its end."""

    def __init__(self) -> None:
        self._parents_end, self._forks_end = socket.socketpair()
        for end in (self._parents_end, self._forks_end):
            end.setblocking(True)  # A program may have set a timeout for all new sockets.
        self._thread = Thread(self._serve, "calls")
        self.is_answering = False

    @staticmethod
    def is_needed() -> bool:
        """Returns whether there is any function to call."""
        return bool(_functions)

    def use_in_fork(self) -> None:
        """Sends this process's calls to its parent from now on."""
        global _parent
        self._parents_end.close()
        _parent = _Parent(self._forks_end)

    def serve(self) -> None:
        """Begins to answer the fork on a thread."""
        self._forks_end.close()
        self._thread.start()

    def close(self) -> None:
        """Waits for the call that is running, and makes no more."""
        self._thread.stopping.set()
        self._hang_up()
        self._thread.end()
        self._parents_end.close()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._parents_end.shutdown(socket.SHUT_RDWR)  # Other forks hold copies of the descriptor.

    def _serve(self) -> None:
        with suppress(BaseException):  # The fork then fails, and the threads meet any real error.
            while True:
                calls = _receive(self._parents_end)
                self.is_answering = True
                answers = _pickled(_parent.ask(calls) if _parent else self._answers(calls))
                self.is_answering = False
                self._parents_end.sendall(answers, socket.MSG_NOSIGNAL)
        self.is_answering = False
        self._hang_up()

    def _answers(self, calls: Iterable[_Call]) -> Iterator[object]:
        for function, key, arguments in calls:
            if self._thread.stopping.is_set():
                return
            try:
                yield _functions[function].function(key, *arguments)
            except DataError as error:
                yield error


class _Unanswered(BaseException):
    """Breaks an action off. Its argument is the call."""


class _Mapping(threading.local):
    answers: dict[tuple[int, Hashable], object] | None = None


class _Parent:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lock, self._mapping = connection, threading.Lock(), _Mapping()
        self._faulty: dict[tuple[int, Hashable], DataError] = {}
        """The latest errors. A row with a fault is read once more, to report it."""

    def ask(self, calls: list[_Call]) -> list[Any]:
        """Returns the answers to as many of the first calls as fit into a message."""
        with self._lock:
            self._connection.sendall(_pickled(calls))
            return _receive(self._connection)

    def answer(self, call: _Call) -> Any:
        if (answers := self._mapping.answers) is None:
            return self._faulty.pop(call[:2], None) or self.ask([call])[0]
        if call[:2] not in answers:
            raise _Unanswered(call)
        return answers[call[:2]]

    def map(self, action: Callable[[Any], _T], values: Sequence[Any]) -> list[_T]:
        results: dict[int, _T] = {}
        answers = self._mapping.answers = {}
        try:
            while calls := _try_each(action, values, results):
                while calls:
                    found = self.ask(calls)
                    answers |= {call[:2]: one for call, one in zip(calls, found, strict=False)}
                    del calls[: len(found)]
        finally:
            self._mapping.answers = None
        errors = [(key, one) for key, one in answers.items() if isinstance(one, DataError)]
        if errors:
            self._faulty = dict([*self._faulty.copy().items(), *errors][-_MAX_KEPT_ERRORS:])
        return [results[index] for index in range(len(values))]


def _try_each(action: Callable[[Any], _T], values: Sequence[Any], results: dict[int, _T]) -> list[_Call]:
    """Adds the results that are missing, and returns the calls at which the others were broken off."""
    calls = []
    for index, value in enumerate(values):
        try:
            if index not in results:
                results[index] = action(value)
        except _Unanswered as unanswered:
            calls.append(unanswered.args[0])
    return calls


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row's tensor is often a view of a whole dataset, all of which torch would send with it."""
        if type(value) is not torch.Tensor:
            return NotImplemented
        try:
            return torch.from_numpy, (value.numpy(),)  # Unlike ``clone``, this keeps the GIL.
        except (TypeError, RuntimeError):  # NumPy lacks its type or device, or it has a gradient.
            return value.clone().__reduce_ex__(5)


def _pickled(values: Iterable[object]) -> memoryview:
    """Returns a message with as many of the first values as fill it."""
    (file := io.BytesIO()).seek(_SIZE_BYTES)
    for value in values:
        _Pickler(file, 5).dump(value)
        if file.tell() > _FULL_MESSAGE_BYTES:
            break
    message = file.getbuffer()
    message[:_SIZE_BYTES] = (len(message) - _SIZE_BYTES).to_bytes(_SIZE_BYTES, "big")
    return message


def _receive(connection: socket.socket) -> list[Any]:
    size = int.from_bytes(_read(connection, _SIZE_BYTES), "big")
    file, values = io.BytesIO(_read(connection, size)), []
    while file.tell() < size:
        values.append(pickle.load(file))  # Only our own processes have written these bytes.
    return values


def _read(connection: socket.socket, size: int) -> bytes:
    """Unlike a ``Connection`` of multiprocessing, this lets go of the GIL only once for a long message."""
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError("the other process has hung up")
        data += piece
    return data
