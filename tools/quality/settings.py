"""The ways to keep a cache that are measured, and their names."""

from __future__ import annotations

from dataclasses import dataclass

import kvcache

_STEPS = ("rotate", "search", "calibrate")
_PLAIN = ("fp8", "fp8_pow2", "fp8_static", "kvfp4", "mxfp4")
_NVFP4 = ("nvfp4_refined", "nvfp4", "nvfp4_static")


@dataclass(frozen=True)
class Setting:
    keys: str
    values: str
    steps: tuple[str, ...] = ()

    @classmethod
    def parse(cls, name: str) -> Setting:
        """From KEYS[/VALUES][+rotate][+search][+calibrate]."""
        formats, *steps = name.split("+")
        keys, _, values = formats.partition("/")
        for format in (keys, values or keys):
            if format not in kvcache.FORMATS:
                raise ValueError(
                    f"setting: got format {format!r}, needs one of {', '.join(kvcache.FORMATS)}"
                )
        for step in steps:
            if step not in _STEPS:
                raise ValueError(f"setting: got step {step!r}, needs one of {', '.join(_STEPS)}")
        return cls(keys, values or keys, tuple(step for step in _STEPS if step in steps))

    @property
    def formats(self) -> str:
        return self.keys if self.keys == self.values else f"{self.keys}/{self.values}"

    def __str__(self) -> str:
        return "+".join([self.formats, *self.steps])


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
)
