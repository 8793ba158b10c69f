"""The processes that share a job."""

import sys
from typing import Any


class Group:
    """What a job needs of `detectron2.utils.comm`. This one is a group of one."""

    def get_rank(self) -> int:
        return 0

    def get_world_size(self) -> int:
        return 1

    def gather(self, data: Any) -> list[Any]:
        return [data]

    all_gather = gather


ALONE = Group()


def own_group() -> Any:
    """Return this process's `Group`. Only one that has imported Detectron2 can have company."""
    return sys.modules.get("detectron2.utils.comm", ALONE)
