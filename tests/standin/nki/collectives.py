class ReplicaGroup:
    """Keeps the caller's lists, and compares by value."""

    def __init__(self, groups):
        if type(groups) is not list or not all(type(group) is list for group in groups):
            raise TypeError("ReplicaGroup takes a list of lists")
        if not all(type(rank) is int for group in groups for rank in group):
            raise TypeError("ranks must be plain ints")
        self.groups = groups

    def __eq__(self, other):
        return self.groups == other.groups
