def action(completions, answer, **kwargs):
    """The share of the answer's letters that the reply holds, and as much again for the exact answer."""
    replies = [completion[-1]["content"] for completion in completions]
    return [
        (sum(letter in reply for letter in right) / len(right) + (reply == right)) / 2
        for reply, right in zip(replies, answer, strict=True)
    ]
