"""Turns a recipe's data into tokenised training and held-out rows. docs/data.md describes what is accepted.

A row is read from its source (`sources`, `files`), has its columns identified (`columns`), becomes a conversation
(`examples`, `messages`), is fitted to the chat template (`fitting`), is rendered (`template`), is checked for lost
text (`coverage`), is tokenised (`encoder`), and is cached (`store`) with a `report` of what was lost. `splits` runs
these steps, and a task's `RowType` supplies the parts that differ between tasks. `parts` lists a recipe's
sources, `mixture` joins their rows, and `order` picks those of each step.
"""
