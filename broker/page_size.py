"""Choosing how many rows to read at once, where a row may have a hundred bytes or tens of thousands."""

# Other tenants' work waits while a page is read, published or written back.
_PAGE_BYTES = 1024**2


class PageSize:
    """`rows` is at most `most`, and fewer for as long as the rows that are read are large."""

    def __init__(self, most: int) -> None:
        self.rows = self._most = most

    def learn(self, rows: int, size: int) -> None:
        """Note a page of so many rows, with so many bytes in all."""
        if rows:
            self.rows = max(1, min(self._most, _PAGE_BYTES * rows // max(1, size)))
