"""`autotune`."""

from os import PathLike

from .. import _native


class autotune:
    """Makes calls use the fastest plan for their shape, in every thread.

    It takes effect at once. As a context manager it puts the earlier setting back afterwards.

    Args:
        enabled: False goes back to the default plans.
        search: Whether to time the plans of a call that the cache does not know. A search takes
            about a second and 2 GB, and waits for the GPU. None is made during a graph's capture.
        cache: The file of plans, in place of the one that the `rowfuse` program uses too.
    """

    def __init__(
        self, enabled: bool = True, *, search: bool = True, cache: str | PathLike[str] | None = None
    ) -> None:
        self._earlier = _native.set_tuning(_native.Tuning(search, cache) if enabled else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_exception: object) -> None:
        _native.set_tuning(self._earlier)
