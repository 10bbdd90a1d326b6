"""DAPO's soft penalty for length: over the last tokens before the limit, it falls from 0 to -1."""


def penalty(completion_ids, limit, margin):
    return [-min(1.0, max(0, len(ids) - (limit - margin)) / margin) for ids in completion_ids]


def last_4096_of_20480(completion_ids):
    return penalty(completion_ids, limit=20480, margin=4096)


def last_1000_of_10000(completion_ids):
    return penalty(completion_ids, limit=10000, margin=1000)
