"""Usage: option_variables.py LIGHTHOUSE

Prints the variables that a trainer reads. It finds them by giving each a value to refuse.
"""

import logging
import os
import sys

# Too long for a name or a token, and not a number, an address or a file.
BAD = "no such: value\x7f" * 500


def refusal(variable, **options):
    """What a Manager says when the variable is bad, or None if it connects."""
    os.environ[variable] = BAD
    try:
        lightship.Manager(**options).close()
    except lightship.UsageError as error:
        return str(error)
    finally:
        del os.environ[variable]
    return None


if __name__ == "__main__":
    os.environ["LIGHTSHIP_LOG_LEVEL"] = "error"
    import lightship

    assert refusal("LIGHTSHIP_UNKNOWN", address=sys.argv[1]) is None
    if logging.getLogger("lightship").level == logging.ERROR:
        print("LIGHTSHIP_LOG_LEVEL")
    # The bad timeout keeps a trainer that ignores the variable from trying the default address.
    if "address" in refusal("LIGHTSHIP_ADDRESS", lighthouse_timeout=0):
        print("LIGHTSHIP_ADDRESS")
    options = [name for name in lightship.Options.__annotations__ if name != "address"]
    for variable in [*(f"LIGHTSHIP_{name.upper()}" for name in options), "RANK", "WORLD_SIZE"]:
        if refusal(variable, address=sys.argv[1]):
            print(variable)
