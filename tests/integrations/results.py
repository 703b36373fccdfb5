"""Judging what a check returns."""


def faults(result):
    """`errors` must be tiny, `effects` well above them, and each of `refusals` must hold its own key."""
    found = [f"{name}: {value:.2g}" for name, value in result["errors"].items() if not value < 1e-5]
    found += [f"{name} has no effect" for name, value in result.get("effects", {}).items() if not value > 1e-3]
    return found + [
        f"{words!r} is not in {text!r}" for words, text in result.get("refusals", {}).items() if words not in text
    ]
