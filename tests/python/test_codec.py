"""The encoding of state."""

import dataclasses
import enum
import gc
import json
import math
import random
import time
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest

from lightship import StateError, _codec


def encoded(value, **options):
    tree, buffers = _codec.encode(value, "state", **options)
    return tree, [buffer for _, buffer in buffers]


def flattened(value, **options):
    tree, buffers = encoded(value, **options)
    return tree, [bytes(buffer.export()) for buffer in buffers]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 0, -(2**63), 2**64, -(10**50), "", "é\n\0\udc80", b"\0\xff", bytearray(b"ab")],
        [0.1, -0.0, 1.0, 5e-324, math.inf, -math.inf, math.nan, 1 - 2j],
        [[], (), {}, set(), frozenset({1}), ["list"], ("raw", 0)],
        {"b": 1, "a": {3: 4, (1, "x"): None, None: 2.5, True: []}},
        [OrderedDict(z=1, a=2), Counter({30: 1, 80: 2})],
        [np.float32(0.1), np.float64(2), np.int8(-1), np.bool_(True), np.str_("x"), np.str_("")],
        [np.array(3.5), np.zeros((0, 4), "int16"), np.arange(12, dtype="uint64").reshape(3, 4).T],
        [
            np.arange(6)[::-2],
            np.ones(2, ">f4"),
            np.array(["ab", "c"]),
            np.zeros(1, "datetime64[s]"),
        ],
        random.Random(1).getstate(),
        np.random.default_rng(1).bit_generator.state,
    ],
)
def test_a_value_comes_back_with_its_types_and_order(value):
    assert repr(_codec.decode(*encoded(value))) == repr(value)


def test_the_format_is_what_other_releases_read():
    value = {"lr": 0.5, 1: (None, math.inf), "w": np.array([1, 2], "<i2")}
    assert flattened(value) == (
        b'["dict","lr",0.5,1,["tuple",null,["float","inf"]],'
        b'"w",["ndarray",["tuple","<i2",["tuple",2],["raw",0]]]]',
        [b"\1\0\2\0"],
    )


def test_equal_state_gives_the_audit_equal_bytes():
    def state(keys, order):
        return {key: [np.eye(2, 3, key, order=order), set(keys)] for key in keys}

    one, other = state([0, 8, 1], "C"), state([8, 1, 0], "F")
    assert flattened(one, for_audit=True) == flattened(other, for_audit=True)
    other[8][0][0, 0] = 1
    assert flattened(one, for_audit=True) != flattened(other, for_audit=True)


def test_a_contiguous_array_is_served_from_its_own_memory_under_its_path():
    moments = np.ones(3)
    _, [(path, buffer)] = _codec.encode({"state": {0: {"exp_avg": moments}}}, "optimizer")
    assert path.startswith("state/0/exp_avg")
    assert np.shares_memory(np.from_dlpack(buffer.export()), moments)


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (lambda: 0, "it is a builtins.function"),
        (enum.IntEnum("Mode", "A").A, "Mode"),
        (time.gmtime(0), "struct_time"),
        (defaultdict(list), "defaultdict"),
        (np.ma.masked_array([1]), "MaskedArray"),
        (np.array([print]), "not plain data"),
        (np.zeros(1, "i4,f4"), "not plain data"),
        (cycle(), "contains itself"),
    ],
)
def test_what_cannot_be_encoded_is_named_by_its_path(value, why):
    with pytest.raises(StateError, match=r"cannot encode state\['groups'\]\[1\].*" + why):
        encoded({"groups": [0, value]})


def test_the_deepest_value_that_encodes_also_decodes():
    value = math.inf
    for _ in range(_codec.MAX_DEPTH):
        value = [value]
    assert _codec.decode(*encoded(value)) == value
    with pytest.raises(StateError, match="levels deep"):
        encoded([value])


def test_an_overlong_tree_is_refused():
    with pytest.raises(StateError, match="keep long lists of numbers in arrays"):
        encoded("x" * _codec.MAX_TREE_BYTES)


def test_an_extension_adds_a_type(monkeypatch):
    @dataclasses.dataclass
    class Shard:
        rows: list

    tree = None
    with monkeypatch.context() as patch:
        patch.setattr(_codec, "_extensions", dict(_codec._extensions))
        _codec.register(
            _codec.Extension("shard", lambda v: type(v) is Shard, vars, lambda d: Shard(**d))
        )
        tree, buffers = encoded([Shard([1, 2])])
        assert _codec.decode(tree, buffers) == [Shard([1, 2])]
    with pytest.raises(StateError, match="'shard', which is unknown here"):
        _codec.decode(tree, buffers)


def array_node(dtype, *shape):
    return json.dumps(["ndarray", ["tuple", dtype, ["tuple", *shape], ["raw", 0]]]).encode()


@pytest.mark.parametrize(
    "tree",
    [
        b"",
        b"\xff",
        b"{}",
        b"[]",
        pytest.param(b'["list",' * 100_000, id="deep"),
        b'["dict",1]',
        b'["raw",1]',
        b'["list",["raw",0],["raw",0]]',
        b'["bytearray",1000000000000]',
        array_node("O", 1),
        array_node("<f8", 10**12),
        array_node("<f8", -1),
    ],
)
def test_a_damaged_tree_is_refused(tree):
    with pytest.raises(StateError, match="cannot be decoded"):
        _codec.decode(tree, encoded(np.zeros(1))[1])


def test_random_damage_raises_nothing_else():
    tree, buffers = encoded({"a": [np.ones((2, 2)), 2**70, b"x"], 2: Counter("ab"), 3: {1.5}})
    dice, refused = random.Random(7), 0
    for _ in range(3000):
        damaged = bytearray(tree)
        damaged[dice.randrange(len(tree))] = dice.choice(b'[]",-019aef')
        try:
            _codec.decode(bytes(damaged), buffers)
        except StateError:
            refused += 1
    assert refused > 1500


def test_the_garbage_collector_rests_while_a_tree_is_built_and_is_left_as_it_was():
    collections = []

    def count(phase, _):
        collections.append(phase)

    value = [[index] for index in range(50_000)]
    gc.callbacks.append(count)
    try:
        decoded = _codec.decode(_codec.encode(value, "value")[0], [])
    finally:
        gc.callbacks.remove(count)
    assert decoded == value
    assert collections.count("start") <= 5
    for switch, enabled in (gc.disable, False), (gc.enable, True):
        switch()
        with pytest.raises(StateError):
            _codec.encode(object(), "value")
        assert gc.isenabled() == enabled
