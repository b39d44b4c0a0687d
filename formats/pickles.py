"""Reads the structure of a pickle as inert data. Nothing is imported, called or constructed."""

import pickletools
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from pulse_cli.formats import limits
from pulse_cli.formats.fields import typed

_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MAKING_OBJECTS = {
    *(*_TUPLES, "TUPLE", "FROZENSET", "EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT"),
    *("GLOBAL", "STACK_GLOBAL", "REDUCE", "NEWOBJ", "NEWOBJ_EX", "BINPERSID"),
}
# Two bytes of a pickle can name any earlier object again, so no step may cost as much as an object is large.
_LONGEST_NAME = 64
_MOST_ATTRIBUTES = 64


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """What would have been an object: the name of its class or function, and what it was given.

    A dict is a node too, so that no key from the file is ever hashed.
    """

    name: str
    args: Any = ()
    state: Any = None
    items: list[tuple[Any, Any]] = field(default_factory=list)

    def get(self, key: str) -> Any:
        """An item, or else an attribute."""
        states = self.state[:2] if isinstance(self.state, list) else [self.state]  # a pair where there are slots
        attributes = (state.items for state in states if isinstance(state, Node))
        pairs = islice(chain(self.items, *attributes), _MOST_ATTRIBUTES)
        return next((value for name, value in pairs if name == key), None)


def outline(pickle: bytes) -> Any:
    """Raises one of `fields.MALFORMED`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    objects = 0

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for number, (opcode, argument, _) in enumerate(pickletools.genops(pickle)):
        objects += opcode.name in _MAKING_OBJECTS
        if number >= limits.PICKLE_OPCODES or objects + len(memo) > limits.PICKLE_OBJECTS:
            raise ValueError("the pickle is past the limit")
        match name := opcode.name:
            case _ if name in _VALUES or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE" | "FROZENSET":
                stack.append(pop(_TUPLES[name] if name in _TUPLES else len(stack) - marks.pop()))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append(Node("dict"))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = pop(1 if name == "APPEND" else len(stack) - marks.pop())
                if isinstance(stack[-1], list):
                    stack[-1] += values
            case "SETITEM" | "SETITEMS":
                values = pop(2 if name == "SETITEM" else len(stack) - marks.pop())
                stack[-1].items += zip(values[::2], values[1::2], strict=True)
            case "GLOBAL" | "STACK_GLOBAL":
                qualified = typed(argument or pop(2)[1], str)
                stack.append(Node(qualified[-_LONGEST_NAME:].rpartition(" ")[2]))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = pop(3 if name == "NEWOBJ_EX" else 2)
                stack.append(Node(function.name, args))
            case "BINPERSID":
                stack.append(Node("storage", stack.pop()))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise ValueError(f"the pickle uses {name}")
    return stack.pop()
