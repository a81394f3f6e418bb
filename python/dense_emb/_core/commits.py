"""Changes in two steps, so that a call that is refused or runs out of memory changes nothing."""

from collections.abc import Callable, Sequence

Commit = Callable[[], object]  # a change for which everything has been checked and allocated


def in_turn(commits: Sequence[Commit]) -> Commit:
    def commit() -> None:
        for each in commits:
            each()

    return commit
