"""An environment for `generated:boxes`. The model must ask for the right box before it can say what is in it."""

import re
from typing import Any


class Boxes:
    """Opens the box that the model's first turn names, and pays for a second turn that names the thing inside."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.box = str(fields["box"])
        self.thing = fields["answer"]
        self.is_open = False
        self.is_right = False

    def step(self, response: str) -> str | None:
        if self.is_open:
            self.is_right = re.findall(r"\w+", response.lower())[-1:] == [self.thing]
        elif re.findall(r"\d+", response) == [self.box]:
            self.is_open = True
            return f"It holds a {self.thing}. What is in the box?"
        return None

    def reward(self) -> float:
        return 1.0 if self.is_right else 0.2 * self.is_open
