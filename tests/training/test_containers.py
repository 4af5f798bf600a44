from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest

from rig.containers import find, map_members, members

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Slotted:
    item: object


@dataclass
class Extended:
    item: object

    def __post_init__(self):
        self.extra = b"extra"


class Plain:
    def __init__(self, item):
        self.item = item


def test_find_names_each_match_by_the_expression_that_reaches_it():
    value = {"a": [1, b"x"], 2: Pair(Slotted(b"y"), Extended(0)), object(): SimpleNamespace(item=b"z")}
    assert dict(find(value, (bytes,), "v")) == {
        "v['a'][1]": b"x",
        "v[2][0].item": b"y",
        "v[2][1].extra": b"extra",
        "v[object].item": b"z",
    }


def test_find_ends_on_a_cycle_and_on_a_long_container():
    cycle = [b"x"]
    cycle.append(cycle)
    assert len(list(find(cycle, (bytes,), ""))) == 4
    assert len(list(find([b"x"] * 5000, (bytes,), ""))) == 1024


@pytest.mark.parametrize("value", [Plain(1), UserDict(item=1), MappingProxyType({"item": 1})])
def test_other_objects_and_mappings_are_opened_only_on_request(value):
    assert members(value) is None
    assert list(members(value, any_object=True)) == [("item", 1)]


@pytest.mark.parametrize("value", ["text", 1, None, Slotted, pytest, lambda: None])
def test_strings_classes_modules_and_functions_are_not_containers(value):
    assert members(value, any_object=True) is None
    assert map_members(value, str) is value


@pytest.mark.parametrize("value", [[1], (1,), Pair(1, 1), OrderedDict(a=1), UserDict(a=1), Slotted(1), Plain(1)])
def test_map_members_keeps_the_type_and_leaves_the_original_unchanged(value):
    result = map_members(value, lambda item: item + 1)
    assert type(result) is type(value)
    assert {item for _, item in members(result, any_object=True)} == {2}
    assert {item for _, item in members(value, any_object=True)} == {1}
