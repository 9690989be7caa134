"""The ways to keep a cache that are measured, and their names."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import kvcache

SYNTAX = "KEYS[/VALUES][+rotate][+quick or +search][+calibrate or +forward][+firstN][+recentN]"

# Of the steps in one tuple, a setting takes one.
_CHOICES = (("rotate",), ("quick", "search"), ("calibrate", "forward"))
_STEPS = tuple(step for choice in _CHOICES for step in choice)
_PLAIN = ("fp8", "fp8_pow2", "fp8_static", "kvfp4", "mxfp4")
_NVFP4 = ("nvfp4_refined", "nvfp4", "nvfp4_static")


@dataclass(frozen=True)
class Setting:
    keys: str
    values: str
    steps: tuple[str, ...] = ()
    first: int = 0
    recent: int = 0

    @classmethod
    def parse(cls, name: str) -> Setting:
        """From a name of SYNTAX."""
        formats, *steps = name.split("+")
        keys, _, values = formats.partition("/")
        for format in (keys, values or keys):
            if format not in kvcache.FORMATS:
                raise ValueError(
                    f"setting: got format {format!r}, needs one of {', '.join(kvcache.FORMATS)}"
                )
        exact = {}
        for step in steps:
            if counted := re.fullmatch(r"(first|recent)([0-9]{1,7})", step):
                exact[counted[1]] = int(counted[2])
            elif step not in _STEPS:
                raise ValueError(f"setting: got step {step!r}, needs one of {SYNTAX}")
        for choice in _CHOICES:
            if len(set(choice) & set(steps)) > 1:
                raise ValueError(f"setting: got {' and '.join(choice)}, needs one of them")
        return cls(keys, values or keys, tuple(step for step in _STEPS if step in steps), **exact)

    @property
    def is_calibrated(self) -> bool:
        return "calibrate" in self.steps or "forward" in self.steps

    @property
    def search(self) -> Literal["none", "quick", "thorough"]:
        return (
            "thorough" if "search" in self.steps else "quick" if "quick" in self.steps else "none"
        )

    @property
    def formats(self) -> str:
        return self.keys if self.keys == self.values else f"{self.keys}/{self.values}"

    def __str__(self) -> str:
        exact = {"first": self.first, "recent": self.recent}
        counted = (f"{name}{count}" for name, count in exact.items() if count)
        return "+".join([self.formats, *self.steps, *counted])


DEFAULTS = (
    "bf16",
    *(format + steps for format in _PLAIN for steps in ("", "+rotate")),
    *(
        format + steps
        for format in _NVFP4
        for steps in ("", "+rotate", "+search", "+rotate+search")
    ),
    "fp8+rotate+calibrate",
    *(format + "+rotate+search+calibrate" for format in (*_NVFP4, "fp8/nvfp4_static")),
    "nvfp4_static+rotate+quick+calibrate",
    "nvfp4_static+rotate+quick+first4+recent128",
    "nvfp4_static+rotate+quick+calibrate+first4+recent128",
    "nvfp4_static+rotate+quick+forward+first4+recent128",
)
