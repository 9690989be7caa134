"""The keyword options of the operations. None is the same as leaving one out."""

from __future__ import annotations

from typing import Literal, TypedDict

from kvcache._arrays import Array
from kvcache._faults import FaultRecord


class LaunchOptions(TypedDict, total=False):
    """faults: where a GPU reports bad indices, and either back end non-finite input.
    check_duplicates: makes a store look for duplicate slots. On a GPU it needs `faults`.
    release_early: from sm_90, lets the next kernel start before this one has written, if it is
        launched with programmatic dependent launch. It must be one of kvcache's, or wait by itself.
    """

    faults: FaultRecord | None
    check_duplicates: bool
    release_early: bool


class DecodeOptions(LaunchOptions, total=False):
    """scale: for the static formats; a number, or float32 with one value or one for each head.
    rotation: 16, 32, 64 or 128 for Hadamard's matrix, or your own. A read undoes it.
    channel_offset, channel_scale: float32 of [dim] or [heads, dim]. A store takes
        (x - offset) / scale before the rotation, and a read undoes that.
    """

    scale: float | Array | None
    rotation: int | Array | None
    channel_offset: Array | None
    channel_scale: Array | None


class EncodeOptions(DecodeOptions, total=False):
    """ties: the E2M1 tie rule of mxfp4 and kvfp4.
    search: how hard the nvfp4 formats look for block scales.
    clip_mask: an output of uint8 [..., dim / 8], set where a scaled magnitude is under 6.
    norm_weight, norm_epsilon: RMS norm, before all else.
    rope, positions: (cos, sin) tables of [positions, pairs], and each token's position.
    rope_pairing: "adjacent" rotates a row's last 2 * pairs values, as DeepSeek does, and is the
        default. "halves" rotates its first, value i with value i + pairs, as Llama does.
    """

    ties: Literal["even", "toward_zero", "away_from_zero"] | None
    search: Literal["none", "quick", "thorough"] | None
    clip_mask: Array | None
    norm_weight: Array | None
    norm_epsilon: float | None
    rope: tuple[Array, Array] | None
    positions: Array | None
    rope_pairing: Literal["adjacent", "halves"] | None
