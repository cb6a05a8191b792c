"""What the hooks tell a recording, which is imported only once a user has chosen something."""

from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from probe_lsp.capture.tape import Call
from probe_lsp.capture.traits import Traits


class Observer(Protocol):
    def wants(self, call: Call, args: Any, kwargs: Any) -> bool:
        """Whether to be told of this outermost call, and of those inside it."""

    def enter(
        self, callee: Any, name: str, path: str, args: Any, kwargs: Any, frame: FrameType
    ) -> Callable[[Any], None] | None:
        """A module, a compiled callable or an autograd function is called. What is returned takes its result."""

    def before_write(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType) -> None: ...

    def after_function(self, traits: Traits, args: Any, kwargs: Any, frame: FrameType, result: Any) -> None: ...

    def turn(self, finished: int) -> None:
        """A step is over, and the next one's deep step has not begun."""

    def is_active(self) -> bool: ...

    def forget_tensors(self) -> None: ...

    def finish(self) -> None: ...
