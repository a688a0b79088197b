#!/usr/bin/env python3
"""Writes src/checkpoint/grids.h from the tables of the gguf package."""

import textwrap
from pathlib import Path

from gguf import quants

GRIDS = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"]
HEAD = """\
#pragma once

#include <string_view>

// Written by scripts/write_grids.py. The points that a grid format's indexes stand for are a part of its
// definition. They were chosen by ggml's authors, and come from the gguf package (MIT licence).
//
// A point is two characters. Each, less '(', is a number whose digits, lowest first, pick the levels of
// half of the point's weights: two digits in base 8 for IQ3, and four in base 3 for the others.
namespace plancha::blocks {

// clang-format off
"""
TAIL = """\
// clang-format on

}  // namespace plancha::blocks
"""


def declaration(name: str) -> str:
    kind = getattr(quants, name)
    kind.init_grid()
    halves = kind.grid.reshape(-1, kind.grid_shape[1] // 2).tolist()
    base = len(kind.grid_map)
    numbers = [sum(kind.grid_map.index(level) * base**i for i, level in enumerate(half)) for half in halves]
    lines = textwrap.wrap("".join(chr(ord("(") + it) for it in numbers), 100, break_on_hyphens=False)
    literals = "\n".join(f'    R"({line})"' for line in lines)
    return f"constexpr std::string_view k{name.title().replace('_', '')}Points =\n{literals};\n"


if __name__ == "__main__":
    target = Path(__file__).parents[1] / "src" / "checkpoint" / "grids.h"
    target.write_text(HEAD + "\n".join(map(declaration, GRIDS)) + TAIL)
