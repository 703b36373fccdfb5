"""An environment for `generated:boxes`. The model must ask for the right box before it can say what is in it."""

import re
from typing import Any


class Boxes:
    """Opens the box that the model's first turn names, and pays for a second turn that names the thing inside."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.box = str(fields["box"])
        self.thing = fields["answer"]
        self.is_open = False
        self.score = 0.0

    def step(self, response: str) -> str | None:
        if self.is_open:
            # Getting this far earns a little, so that the model learns to end its first turn.
            self.score = 1.0 if re.findall(r"\w+", response.lower())[-1:] == [self.thing] else 0.2
        elif re.findall(r"\d+", response) == [self.box]:
            self.is_open = True
            return f"You see a {self.thing}. What is in the box? One word."
        return None

    def reward(self) -> float:
        return self.score
