"""Checks, when an adapter is imported, that its framework is there and has the hooks it needs."""

import importlib
import importlib.metadata
import operator
import re
import warnings
from collections.abc import Iterable, Mapping


def require(
    package: str, oldest: str, newest: str, hooks: Mapping[str, Iterable[str]], *, extra: str = ""
) -> None:
    """Raises ImportError with the remedy, or warns of a release that is newer than those tested.

    `hooks` has dotted names of attributes, by module. `extra` is the adapter's name, and that of
    the extra which installs the right releases, if it is not the package's.
    """
    extra = extra or package
    remedy = f"pip install 'lightship[{extra}]' installs a release from {oldest} to {newest}"
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"lightship.{extra} needs the package {package}; {remedy}") from None
    if _release(version) < _release(oldest):
        raise ImportError(f"lightship.{extra} cannot use {package} {version}; {remedy}")
    for module, names in hooks.items():
        for name in names:
            try:
                operator.attrgetter(name)(importlib.import_module(module))
            except (AttributeError, ImportError) as error:
                raise ImportError(
                    f"lightship.{extra} needs {module}.{name}, which {package} {version} does not "
                    f"have; upgrade Lightship, or {remedy}"
                ) from error
    if _release(version) > _release(newest):
        warnings.warn(
            f"lightship.{extra} has been tested with {package} {oldest} to {newest}, and this is "
            f"{version}. The hooks that it needs are there, but may have changed; {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
