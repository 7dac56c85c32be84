"""Which pages of the KV cache each row holds. Only bookkeeping: the memory is in `cache`."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_dsplugin.sharding.workspace import PAGE, RESERVED_TOKENS

_Content = tuple[int, tuple[int, ...]]  # the serial number of the page before, and this one's tokens


@dataclass(eq=False)
class CachedRow:
    limit: int  # the most tokens that it can come to hold
    length: int = 0
    pages: list[int] = field(default_factory=list)

    def lacks(self, length: int) -> int:
        """The pages that it takes to reach this length. A row takes some ahead, so that it seldom asks."""
        if length <= len(self.pages) * PAGE:
            return 0
        return -(-max(length, min(self.limit, length + RESERVED_TOKENS)) // PAGE) - len(self.pages)


class Pages:
    """A free page keeps its part of a prompt until it is taken, for the rows that have yet to start."""

    def __init__(self) -> None:
        self._holders: list[int] = []  # by page
        self._serials: dict[int, int] = {}  # by page; new whenever it is taken
        self._next_serial = itertools.count()
        self._free: list[int] = []
        self._by_content: dict[_Content, int] = {}
        self._contents: dict[int, _Content] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def count_after(self, taking: int) -> int:
        """How many pages there would be, free ones too."""
        return len(self) + max(0, taking - len(self._free))

    def find(self, prompt: Sequence[int], limit: int) -> CachedRow:
        """A row that starts with the pages of the prompt that are there already. It holds them only after `open`."""
        row = CachedRow(limit)
        # The last token is always computed, for its logits.
        while row.length + PAGE < len(prompt):
            if (page := self._by_content.get(self._content(row.pages, len(row.pages), prompt))) is None:
                break
            row.pages.append(page)
            row.length += PAGE
        return row

    def count_to_open(self, row: CachedRow, length: int) -> int:
        """The free or new pages that a found row takes."""
        return row.lacks(length) + sum(not self._holders[page] for page in row.pages)

    def open(self, row: CachedRow, prompt: Sequence[int]) -> None:
        """Gives a found row room for its prompt. Later rows share its pages, so it must be computed before them."""
        if revived := {page for page in row.pages if not self._holders[page]}:
            self._free = sorted(set(self._free) - revived)
        self._hold(row.pages)
        self.extend(row, len(prompt))
        for index in range(row.length // PAGE, (len(prompt) - 1) // PAGE):
            self._contents[row.pages[index]] = content = self._content(row.pages, index, prompt)
            self._by_content[content] = row.pages[index]

    def extend(self, row: CachedRow, length: int) -> None:
        for _ in range(row.lacks(length)):
            if not self._free:
                self._free.append(len(self))
                self._holders.append(0)
            row.pages.append(page := heapq.heappop(self._free))
            self._holders[page], self._serials[page] = 1, next(self._next_serial)
            if page in self._contents:
                del self._by_content[self._contents.pop(page)]

    def fork(self, row: CachedRow) -> CachedRow:
        """A row that shares this one's full pages, and has its own for the rest."""
        twin = CachedRow(row.limit, row.length, row.pages[: row.length // PAGE])
        self._hold(twin.pages)
        self.extend(twin, row.length + 1)
        return twin

    def close(self, row: CachedRow) -> None:
        for page in row.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)

    def _hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def _content(self, pages: Sequence[int], index: int, prompt: Sequence[int]) -> _Content:
        return self._serials[pages[index - 1]] if index else -1, tuple(prompt[index * PAGE : (index + 1) * PAGE])
