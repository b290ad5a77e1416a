"""What one trainer's fused loss has changed, and how its calls went."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Seams:
    def __init__(self) -> None:
        # Calls of the loss: under "" if they were fused, else under the reason why not.
        self.tally: Counter[str] = Counter()
        self.undo = ExitStack()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of that method go to `wrapper`, with the method as their first argument."""
        own, is_in_use = getattr(owner, name), True

        def method(*args: Any, **kwargs: Any) -> Any:
            # Another's wrapper may hold this one, after it was taken out.
            return wrapper(own, *args, **kwargs) if is_in_use else own(*args, **kwargs)

        def retire() -> None:
            nonlocal is_in_use
            is_in_use = False

        self.undo.callback(retire)
        self.undo.enter_context(overriding(owner, name, method))


@contextmanager
def overriding(owner: Any, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one instance. What another has set since then stays."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:
            del attributes[name]
            attributes.update(before)


def comes_from(package: str, owner: Any, name: str) -> bool:
    """Whether that method is the package's, and not a subclass's or the instance's own."""
    kind = next((each for each in type(owner).__mro__ if name in vars(each)), object)
    return name not in vars(owner) and kind.__module__.partition(".")[0] == package
