"""Image sizes that a network reaches by doubling a small base grid."""

import itertools
import math
from dataclasses import dataclass

SHORTEST_SIDE = 4
LONGEST_SIDE = 16
FEWEST_DOUBLINGS = 2


def base_grid(height: int, width: int) -> tuple[int, int, int]:
    """The rows and columns of the smallest grid that doubles to this size, and how many times it doubles."""
    doublings = 0
    while height % 2 == width % 2 == 0 and min(height, width) >= 2 * SHORTEST_SIDE:
        height, width, doublings = height // 2, width // 2, doublings + 1
    return height, width, doublings


@dataclass(frozen=True)
class GridSizes:
    """Every size that is a base grid of 4 to 16 cells a side times 4, 8, 16…, with its longer side in these limits."""

    smallest: int
    largest: int

    def __str__(self) -> str:
        return (
            f"a grid of {SHORTEST_SIDE} to {LONGEST_SIDE} cells a side times one of 4, 8, 16 and so on, "
            f"with a longer side of {self.smallest} to {self.largest}"
        )

    def all(self) -> list[tuple[int, int]]:
        """As (height, width)."""
        sides, doublings = range(SHORTEST_SIDE, LONGEST_SIDE + 1), range(FEWEST_DOUBLINGS, self.largest.bit_length())
        sizes = {(rows << n, columns << n) for rows, columns, n in itertools.product(sides, sides, doublings)}
        return sorted(size for size in sizes if self.smallest <= max(size) <= self.largest)

    def nearest(self, height: int, width: int, count: int = 3) -> list[tuple[int, int]]:
        """The nearest first. A change of proportions counts for more than a change of scale."""

        def distance(size: tuple[int, int]) -> float:
            taller, wider = math.log(size[0] / height), math.log(size[1] / width)
            return abs(taller + wider) / 2 + 4 * abs(taller - wider)

        return sorted(self.all(), key=distance)[:count]
