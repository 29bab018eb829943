"""The two forms of registered state, as the save and load callbacks of the native module."""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from lightship import _codec, _codec_arrays, _codec_tensors, _gpu, _options
from lightship._arrays import Loan
from lightship._errors import LightshipError, StateError
from lightship._extension import native

_codec_arrays.register_all()
_codec_tensors.register_all()


class Traits(NamedTuple):
    """What heals and audits can do better for knowing it about a piece of state."""

    # Its `load` only copies each array into place, so it can be given the very arrays of `save`.
    loads_in_place: bool = False
    # Its `load` sets what was saved and does nothing else, so it may be skipped if all is equal.
    loads_only_itself: bool = False
    # Called after `save`. The result maps the path of an array, as in "state/3/exp_avg/2", to
    # whether it is frozen, and to the parameter that it is or that it is an optimizer's state for.
    describer: Callable[[], Callable[[str], tuple[bool, str]]] = lambda: lambda path: (False, "")


# The tree; each buffer's path, memory, whether it is frozen and read-only, and its parameter; and
# the first two of the traits.
Saved = tuple[bytes, list[tuple[str, native.Buffer, bool, bool, str]], bool, bool]


class ArrayState:
    """One array, healed in place. On the wire it is the same as a C++ trainer's plain tensor.

    Each save and load borrows its memory anew, since a tensor may be given new memory.
    """

    def __init__(self, array: object) -> None:
        self._array = array
        self._lend(writable=True)

    def save(self, for_audit: bool, in_place: bool) -> Saved:
        return b"", [("", self._lend(writable=False).buffer, False, False, "")], True, True

    def load(self, tree: bytes, buffers: list[native.Buffer]) -> None:
        loan = self._lend(writable=True)
        here = _shape(loan.buffer)
        there = "saved by a callback" if tree or len(buffers) != 1 else _shape(buffers[0])
        if here != there:
            raise StateError(
                f"it is {here} here but {there} on the peer; register the same state, with the "
                "same shapes, on every replica"
            )
        loan.buffer.copy_from(buffers[0])
        loan.write_back()

    def _lend(self, *, writable: bool) -> Loan:
        return Loan(self._array, writable=writable, any_dtype=True)


class CallbackState:
    """State that the user's callbacks save and load, and that the codec encodes."""

    def __init__(
        self, name: str, save: Callable[[], object], load: Callable[[Any], object], traits: Traits
    ) -> None:
        self._traits = traits
        self._name = name
        self._save = save
        self._load = load
        # This fails now, and not at the first heal, hours later.
        self.save(for_audit=False, in_place=False)

    def save(self, for_audit: bool, in_place: bool) -> Saved:
        fixed: set[int] = set()
        tree, buffers = _codec.encode(
            self._save(), self._name, for_audit=for_audit, in_place=in_place, read_only=fixed
        )
        describe = self._traits.describer()
        described = []
        for index, (path, buffer) in enumerate(buffers):
            frozen, parameter = describe(path)
            described.append((path, buffer, frozen, index in fixed, parameter))
        return tree, described, self._traits.loads_in_place, self._traits.loads_only_itself

    def load(self, tree: bytes, buffers: list[native.Buffer]) -> None:
        if not tree:
            raise StateError("it has callbacks here but is a plain array on the peer")
        try:
            self._load(_codec.decode(tree, buffers))
        finally:
            # The buffers may be freed next, and torch only queues its copies from a GPU's memory.
            if any(buffer.on_gpu for buffer in buffers):
                _gpu.finish_own_stream()


State = ArrayState | CallbackState


def register(
    session: native.Session,
    name: str,
    state: State,
    run: Callable[..., Any],
    *,
    replicated: bool,
    frozen: bool,
) -> None:
    """Registers `state` with the native session. `run` is Session.run_callback.

    The caller must keep both alive. The session holds them weakly, because callbacks often refer to
    the Manager, and the garbage collector cannot see a cycle that passes through native code.
    """
    weak: State = weakref.proxy(state)
    runner: Any = weakref.WeakMethod(run)

    def save(for_audit: bool, in_place: bool) -> Saved:
        with _explained():
            return cast(Saved, runner()(lambda: weak.save(for_audit, in_place), saves=True))

    def load(tree: bytes, buffers: list[native.Buffer]) -> None:
        with _explained():
            runner()(lambda: weak.load(tree, buffers), saves=False)

    session.register_state(name, save, load, replicated, frozen)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Puts an exception's file and line in its text, which is all that the C++ library keeps."""
    try:
        yield
    except LightshipError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        why = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        raise StateError(_options.text("error", why)) from error


def _shape(buffer: native.Buffer) -> str:
    return f"{buffer.count} x {buffer.dtype}"
