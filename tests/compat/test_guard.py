"""The guard itself: on small examples, additions pass, and each kind of break is named."""

import sys

import pytest

import cpp_surface
import one_process
import surface
from tree import output_of

HEADER = """
namespace lightship {
namespace detail { int Hidden(); }
enum class Mode : char { kFast, kSlow = 2 + 3 };
struct Options { int first = 1; int second = 2; };
class Manager {
 public:
  Manager(int size);
  int Start(int until = 7) const;
 private:
  int secret_;
};
}
"""
MODULE = """
__all__ = ["Replica"]
class Base:
    def steps(self, until=None, *, quiet=False): ...
    def _hidden(self): ...
class Replica(Base):
    def __init__(self, model, optimizer): ...
    @property
    def step(self): ...
"""


def read_header(text, folder, symbols=frozenset({"_ZNK9lightship7Manager5StartEi"})):
    (folder / "lightship").mkdir(exist_ok=True)
    (folder / "lightship/all.h").write_text(text)
    return set(cpp_surface.read([folder], symbols, folder))


def read_module(text, folder):
    (folder / "example.py").write_text(text)
    command = [sys.executable, "-B", surface.SUPPORT / "python_surface.py", "example"]
    return set(output_of(*command, env={"PYTHONPATH": str(folder)}).splitlines())


def assert_verdict(read, text, old, new, folder, message):
    assert old in text
    found = surface.breaks(read(text, folder), read(text.replace(old, new), folder))
    if message is None:
        assert found == []
    else:
        assert message in "\n".join(found)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("second = 2;", "second = 2; int third = 3;", None),
        ("2 + 3", "5, kSlower", None),
        ("(int size);", "(int count = 0); void Start(float) noexcept;", None),
        ("int secret_;", "long renamed_;", None),
        ("int Hidden();", "", None),
        ("int Start(int until = 7) const;", "", "Manager::Start(int): returns int"),
        (" public:", "", "Manager::Start(int): returns int"),
        ("until = 7", "until = 8", "Start(int): parameter 1 defaults to 7"),
        ("7) const", "7)", "Start(int): is const"),
        ("Manager(int", "explicit Manager(int", "Manager(int): is implicit"),
        ("kFast,", "kNew, kFast,", "Mode::kFast: is 0"),
        ("int first = 1; int second = 2;", "int second = 2; int first = 1;", "first: is field 1"),
        ("first = 1", "first = 0", "Options::first: starts as 1"),
        ("second = 2;", "second = 2; Options();", "Options: is an aggregate"),
    ],
)
def test_a_change_to_a_header(tmp_path, old, new, message):
    assert_verdict(read_header, HEADER, old, new, tmp_path, message)


def test_a_function_that_the_library_no_longer_exports(tmp_path):
    found = surface.breaks(read_header(HEADER, tmp_path), read_header(HEADER, tmp_path, set()))
    assert found == ["no longer true: lightship::Manager::Start(int): is exported by liblightship"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("optimizer)", "optimizer=None, seed=0)", None),
        ("*, quiet=False", "quiet=False, *, more=1", None),
        ("Base", "Renamed", None),
        ("_hidden", "_other", None),
        ("Replica(Base)", "Replica", "Replica.steps: can be called"),
        ("model, optimizer", "optimizer, model", "Replica: takes model as argument 1"),
        ("optimizer)", "optimizer, *, seed)", "new demand: example.Replica: requires seed"),
        ("until=None", "until=0", "steps: until defaults to None"),
        ("until=None, *", "*, until=None", "steps: takes until as argument 1"),
        ("quiet", "silent", "steps: takes quiet by keyword"),
        ("@property", "", "Replica.step: can be read"),
    ],
)
def test_a_change_to_a_module(tmp_path, old, new, message):
    assert_verdict(read_module, MODULE, old, new, tmp_path, message)


@pytest.mark.parametrize("program", ["plain.py", "diloco.py"])
def test_wrong_weights_are_noticed(program):
    with pytest.raises(AssertionError, match=r"is off by .* at step 1"):
        one_process.check(program, a=[(1, [0.0, 0.0, 0.0])])
