"""Taking turns, so that one tenant's burst does not starve another."""

from collections import deque
from typing import Generic, Protocol, TypeVar


class _OfTenant(Protocol):
    @property
    def tenant(self) -> str: ...


T = TypeVar("T", bound=_OfTenant)


class RoundRobinQueue(Generic[T]):
    """A line for each tenant. The lines are served in turn, and each keeps its order."""

    def __init__(self) -> None:
        self.lines: dict[str, deque[T]] = {}

    def __len__(self) -> int:
        return sum(map(len, self.lines.values()))

    def push(self, item: T, line: str | None = None) -> None:
        """Add it to its tenant's line, unless another is named."""
        self.lines.setdefault(line or item.tenant, deque()).append(item)

    def push_front(self, item: T) -> None:
        self.lines.setdefault(item.tenant, deque()).appendleft(item)

    def pop(self, tenant: str | None = None) -> T:
        tenant = tenant or next(iter(self.lines))
        line = self.lines.pop(tenant)
        item = line.popleft()
        if line:
            self.lines[tenant] = line
        return item
