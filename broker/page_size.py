"""Choosing how many rows to read at once, where a row may have a hundred bytes or tens of thousands."""


class PageSize:
    """`rows` is at most `most`, and fewer for as long as so many would come to more than `size` bytes.

    Other tenants' work waits while a page is read, published or written back.
    """

    def __init__(self, most: int, size: int) -> None:
        self.rows = self._most = most
        self._size = size

    def learn(self, rows: int, size: int) -> None:
        """Note a page of so many rows, with so many bytes in all."""
        if rows:
            self.rows = max(1, min(self._most, self._size * rows // max(1, size)))
