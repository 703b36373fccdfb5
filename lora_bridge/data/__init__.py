"""Turns a recipe's data into tokenised training and held-out rows. docs/data.md describes what is accepted.

A row is read from its source (`sources`, `files`), has its columns identified (`columns`), becomes a conversation
(`examples`, `messages`), is rendered and tokenised (`template`, `encoder`), and is cached (`store`). `splits` runs
these steps, and a task's `RowType` supplies the parts that differ between tasks.
"""
