"""The exceptions, and which of them each status of the C++ library becomes."""

import re


class LightshipError(RuntimeError):
    """The base of all of Lightship's exceptions."""


class UsageError(LightshipError, ValueError):
    """The caller's mistake: a bad argument or option, or a call out of order."""


class StateError(LightshipError):
    """Registered state cannot be encoded or loaded, is damaged, or differs beyond repair."""


class PeerError(LightshipError):
    """A collective failed because of another rank. Training goes on."""


class JobError(LightshipError):
    """This rank cannot go on in the job, or cannot learn whether a step was committed."""


_BY_CODE: dict[str, type[LightshipError]] = {
    "INVALID_ARGUMENT": UsageError,
    "FAILED_PRECONDITION": UsageError,
    "ALREADY_EXISTS": UsageError,
    "CANCELLED": UsageError,
    "DATA_LOSS": StateError,
    "ABORTED": JobError,
    "DEADLINE_EXCEEDED": JobError,
    "UNKNOWN": JobError,
    "PEER": PeerError,
}

_SPELLINGS = {
    "GradientSync::Commit": "commit()",
    "RegisterState": "register_state()",
    "ReportError": "report_error()",
    "RestoreProgress": "load_state_dict()",
    "SaveProgress": "state_dict()",
    "ShouldCommit": "should_commit()",
    "StartStep": "start_step()",
}
# Quoted text is matched too, so that users' names stay as they are.
_CPP_NAME = re.compile(r'"[^"]*"|\b(?:' + "|".join(_SPELLINGS) + r")\b")


def from_status(code: str, message: str) -> LightshipError:
    """Called by the native module for every failed status."""
    kind = _BY_CODE.get(code, LightshipError)
    return kind(_CPP_NAME.sub(lambda found: _SPELLINGS.get(found[0], found[0]), message))
