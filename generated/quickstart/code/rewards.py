"""Rewards have TRL's signature: `completions`, and each column of the data as a keyword."""

import re


def correct(completions, answer, **kwargs):
    """1 for a reply whose last number is the right one."""
    numbers = [re.findall(r"\d+", messages[0]["content"]) for messages in completions]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]
