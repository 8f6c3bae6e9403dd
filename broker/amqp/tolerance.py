"""Keeps one message with undecodable properties from killing the connection that receives it.

pamqp decodes properties while it reads the socket, so an error there closes the connection before any
handler runs, again at each redelivery, and takes the messages behind it along.
"""

import functools
from typing import Any

from pamqp import commands, decode

# The header under which a handler finds what was wrong.
FAULT_HEADER = "x-hpc-undecodable"


@functools.cache
def install() -> None:
    def short_string(value: bytes) -> tuple[int, str]:
        end = value[0] + 1
        return end, value[1:end].decode(errors="replace")

    def unmarshal(self: commands.Basic.Properties, flags: int, data: bytes) -> None:
        faults = []
        for name in self.__slots__:
            if not flags & self.flags[name]:
                continue
            kind = getattr(type(self), "_" + name)
            try:
                used, value = decode.by_type(data, kind)
                setattr(self, name, value)
            except Exception as error:
                # Step over it, so that `reply_to` and `user_id` are still read.
                faults.append(f"`{name}` ({type(error).__name__})")
                used = 4 + int.from_bytes(data[:4]) if kind == "table" else 8
            data = data[used:]
        if self.delivery_mode not in (None, 1, 2):
            faults.append(f"`delivery_mode` ({self.delivery_mode})")
            self.delivery_mode = 2
        if faults:
            self.headers = {**(self.headers or {}), FAULT_HEADER: ", ".join(faults)}

    methods: dict[str, Any] = decode.METHODS
    methods["shortstr"] = short_string
    commands.Basic.Properties.unmarshal = unmarshal  # type: ignore[method-assign, assignment]
