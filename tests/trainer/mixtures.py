"""Two small files of different shapes, for runs on a mixture."""

import json


def mixture_overrides(folder):
    """An epoch has 6 + 1.5 * 4 = 12 rows, so with 5 a step the second epoch begins inside step 3."""
    turns = [
        [{"role": "user", "content": f"Hi {n}"}, {"role": "assistant", "content": "Yo" * (n + 1)}] for n in range(8)
    ]
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    (folder / "sums.csv").write_text("sum,total\n" + "".join(f"{n}+{n},{2 * n}\n" for n in range(6)))
    sums = f"{{path: {folder / 'sums.csv'}, weight: 1.5, columns: {{prompt: sum, completion: total}}}}"
    return (f"data.path=[{folder / 'chat.jsonl'}, {sums}]", "data.eval_rows=2", "train.batch_size=5")
