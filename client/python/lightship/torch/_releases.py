"""Which releases of PyTorch the package accepts. Importing this module checks the installed one."""

import re
import warnings

import torch
import torch.distributed as dist

OLDEST = (2, 7)
NEWEST = (2, 16)


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))


def _checked(version: str) -> tuple[int, int]:
    """The major and minor number. A nightly or a vendor's build counts as the release it names."""
    numbers = re.match(r"v?(\d+)\.(\d+)", version)
    release = (int(numbers[1]), int(numbers[2])) if numbers else NEWEST
    if release < OLDEST:
        raise ImportError(
            f"lightship.torch needs PyTorch {_dotted(OLDEST)} or later, and this is {version}; "
            "upgrade it, or use lightship.Manager, which does not depend on the release"
        )
    if not dist.is_available():
        raise ImportError(
            f"lightship.torch needs torch.distributed, and this PyTorch {version} was built "
            "without it; install another build, or use lightship.Manager"
        )
    if release > NEWEST or not numbers:
        warnings.warn(
            f"lightship.torch has been tested with PyTorch {_dotted(OLDEST)} to {_dotted(NEWEST)}, "
            f"and this is {version}. It relies on some of PyTorch's private names, which may have "
            "changed; upgrade Lightship, or run its tests with this PyTorch",
            RuntimeWarning,
            stacklevel=1,
        )
    return release


RELEASE = _checked(str(torch.__version__))
