"""The dtypes, and the options that `--additional-config '{"kvcache": {...}}'` gives them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvcache._coding import LayerCoding
from kvcache._options import EncodeOptions

CONNECTOR = "KvcacheConnector"
EXACT_FORMAT = "bf16"
_MOST_EXACT_ROWS = 1 << 16


@dataclass(frozen=True)
class Dtype:
    """A value of `--kv-cache-dtype`, and its defaults."""

    name: str
    format: str
    rotate: bool
    keep_first: int = 0
    keep_recent: int = 0

    @property
    def store_options(self) -> EncodeOptions:
        return {"search": "thorough"} if self.format.startswith("nvfp4") else {}

    def plain_codings(self, dim: int, rotate: bool) -> tuple[LayerCoding, LayerCoding]:
        """Returns the codings of keys and of values when there is no calibration."""
        rotation = min(dim & -dim, 128) if rotate else None
        if not self.format.endswith("_static"):
            return LayerCoding(rotation=rotation), LayerCoding(rotation=rotation)
        # Values run smaller than keys. At 1/4 their block scales span what vLLM's own FP8 does.
        return LayerCoding(scale=1.0, rotation=rotation), LayerCoding(scale=0.25, rotation=rotation)


# A rotation harms FP8 keys that have a large bias, so only the four-bit formats have it.
FP8 = Dtype("kvcache_fp8", "fp8", rotate=False)
# The first rows take a block of 16, however few they are.
NVFP4 = Dtype("kvcache_nvfp4", "nvfp4_static", rotate=True, keep_first=16, keep_recent=128)
NVFP4_REFINED = Dtype("kvcache_nvfp4_refined", "nvfp4_refined", rotate=True)
DTYPES = {dtype.name: dtype for dtype in (FP8, NVFP4, NVFP4_REFINED)}


@dataclass(frozen=True)
class Options:
    """The user's options. None leaves a choice to the dtype's default."""

    calibration: str | None = None
    rotate: bool | None = None
    keep_first: int | None = None
    keep_recent: int | None = None


def options_from(additional_config: Any) -> Options:
    """Reads the options, and refuses unknown ones, which would cost accuracy unnoticed."""
    given = additional_config.get("kvcache", {}) if isinstance(additional_config, Mapping) else {}
    if not isinstance(given, Mapping):
        raise ValueError(f"kvcache: got {given!r}, needs a JSON object of options")
    names = [field.name for field in fields(Options)]
    for name in given:
        if name not in names:
            raise ValueError(f"kvcache: got the option {name!r}, needs one of {', '.join(names)}")
    options = Options(**given)

    if not isinstance(options.calibration, str | None):
        raise ValueError(f"kvcache.calibration: got {options.calibration!r}, needs a path")
    if not isinstance(options.rotate, bool | None):
        raise ValueError(f"kvcache.rotate: got {options.rotate!r}, needs true or false")
    if options.rotate is False and options.calibration is not None:
        raise ValueError("kvcache.rotate: got false, but a calibration always rotates the keys")
    for name in ("keep_first", "keep_recent"):
        rows = getattr(options, name)
        if rows is not None and (type(rows) is not int or not 0 <= rows <= _MOST_EXACT_ROWS):
            raise ValueError(
                f"kvcache.{name}: got {rows!r}, needs an integer from 0 to {_MOST_EXACT_ROWS}"
            )
    return options
