"""The processes that share a job."""

import sys
from typing import Any


class Group:
    """What a job needs of `detectron2.utils.comm`. This class stands for a single process."""

    def get_rank(self) -> int:
        return 0

    def get_world_size(self) -> int:
        return 1

    def gather(self, data: Any) -> list[Any]:
        return [data]

    all_gather = gather


SINGLE_PROCESS = Group()


def current_group() -> Any:
    """Return this process's `Group`. Without Detectron2 imported, there are no other processes."""
    return sys.modules.get("detectron2.utils.comm", SINGLE_PROCESS)
