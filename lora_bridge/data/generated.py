"""Generates small data sets for demos and rehearsals. No prompt is in both the train and the test split."""

import hashlib
from collections.abc import Iterator
from itertools import product
from typing import Any

from lora_bridge.errors import UserError

PREFIX = "generated:"
_Rows = Iterator[dict[str, Any]]


def _arithmetic() -> _Rows:
    for a, b in product(range(21), repeat=2):
        yield {"question": f"What is {a} + {b}?", "answer": str(a + b)}


def _orders() -> _Rows:
    wordings = (
        "Please send {count} {colour} {item}s to {city}.",
        "I need {count} {colour} {item}s in {city}.",
        "Can you ship {count} {colour} {item}s to {city}?",
        "Our {city} shop wants {count} {colour} {item}s.",
        "{city} has ordered {count} {item}s, all {colour}.",
        "Get me {count} {item}s in {colour}, for {city}.",
    )
    counts = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
    colours = ("red", "blue", "green", "black", "white")
    items = ("hat", "pen", "cup", "bag", "book", "table")
    cities = ("London", "Paris", "Berlin", "Boston")
    for index, (count, colour, item, city) in enumerate(product(counts, colours, items, cities)):
        wording = wordings[_stable_hash(index) % len(wordings)]
        yield {
            "question": wording.format(count=count, colour=colour, item=item, city=city),
            "answer": f"ORDER {counts.index(count) + 2} | {item} | {colour} | {city}",
        }


def _boxes() -> _Rows:
    things = ("hat", "pen", "cup", "bag", "book", "key", "ball", "coin", "shoe", "ring", "map", "lamp", "doll", "rope")
    for box in range(1, 201):
        question = f'Say "Open box {box}." and nothing else.'
        yield {"question": question, "box": box, "answer": things[_stable_hash(box) % len(things)]}


def _mixed() -> _Rows:
    for first, length in product(range(40), range(1, 9)):
        numbers = [str(number) for number in range(first, first + length)]
        turns = [f"Count from {first} to {numbers[-1]}.", " ".join(numbers)]
        if (first + length) % 3 == 0:
            turns += ["Backwards?", " ".join(reversed(numbers))]
        roles = ("user", "assistant") * 2
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        yield {"messages": messages, "label": turns[-1]}


def _replies() -> _Rows:
    good = ("is lovely", "works well", "is perfect", "came early", "looks great", "is superb", "won a prize", "is safe")
    bad = ("is broken", "was stolen", "is ruined", "came late", "looks awful", "is lost", "fell apart", "is damaged")
    items = ("bike", "car", "phone", "desk", "lamp", "watch", "oven", "boat", "piano", "camera", "sofa", "clock")
    glad, sorry = "Good news!", "Oh dear."
    for item, news in product(items, good + bad):
        chosen, rejected = (glad, sorry) if news in good else (sorry, glad)
        yield {"prompt": f"My {item} {news}.", "chosen": chosen, "rejected": rejected}


_GENERATORS = {"arithmetic": _arithmetic, "boxes": _boxes, "mixed": _mixed, "orders": _orders, "replies": _replies}


def _stable_hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8])


def generated_rows(path: str, split: str) -> list[dict[str, Any]]:
    """Returns one split of `generated:NAME`, in a shuffled order that never changes. The test split is a fifth."""
    generate = _GENERATORS.get(path.removeprefix(PREFIX))
    if generate is None:
        raise UserError(
            f"There is no data set {path!r}. Choose from {', '.join(PREFIX + name for name in _GENERATORS)}."
        )
    if split not in ("train", "test"):
        raise UserError(f"{path} has no split {split!r}. Choose 'train' or 'test'.")
    rows = sorted(generate(), key=_stable_hash)
    num_test = len(rows) // 5
    return rows[:num_test] if split == "test" else rows[num_test:]
