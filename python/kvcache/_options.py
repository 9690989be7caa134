"""The keyword options of the kernel calls. Passing None is the same as leaving an option out."""

from __future__ import annotations

from typing import Literal, TypedDict

from kvcache._arrays import Array
from kvcache._faults import FaultRecord


class LaunchOptions(TypedDict, total=False):
    """The keyword options that every kernel call takes.

    Passing None is the same as leaving an option out. The keys are:

    - `faults`: the `FaultRecord` that counts bad indices and non-finite input.
    - `check_duplicates`: makes a store look for duplicate slots.
    - `release_early`: lets the next kernel start early, by programmatic dependent launch.
    """

    faults: FaultRecord | None
    """The record in which a GPU counts bad indices, and either back end non-finite input.

    It must be on the arrays' device. Without one, faults go unrecorded, except that the methods of
    a `Cache` use `Cache.faults`.
    """
    check_duplicates: bool
    """Whether a store first looks for duplicate slots, at the cost of one more kernel.

    On a GPU it needs `faults`, where the duplicates are counted.
    """
    release_early: bool
    """Whether the stream's next kernel may start before this one has written its output.

    This applies from sm_90, to a next kernel that uses programmatic dependent launch (PDL). Such a
    kernel must be one of kvcache's, or call `cudaGridDependencySynchronize` before it reads.
    """


class DecodeOptions(LaunchOptions, total=False):
    """The keyword options of a call that dequantizes.

    Pages do not record a static scale, a rotation or channel tables, so pass a read the ones that
    the store had. Passing None is the same as leaving an option out. The keys are those of
    `LaunchOptions`, and:

    - `scale`: the scale of `fp8_static` and `nvfp4_static`, as a number or an array.
    - `rotation`: 16, 32, 64 or 128 for a Hadamard rotation of that size, or your own matrix.
    - `channel_offset`, `channel_scale`: float32 tables of `[dim]` or `[heads, dim]`. A store takes
      `(x - offset) / scale` before the rotation, and a read undoes that.
    """

    scale: float | Array | None
    """The static scale of `fp8_static` and `nvfp4_static`, from 1e-30 to 1e30.

    It is a number, or a float32 array on the rows' device with one value, or one for each head. A
    read multiplies by it.
    """
    rotation: int | Array | None
    """An orthogonal rotation that a store applies and a read undoes.

    Each run of `size` values becomes `values @ matrix`. Give a size of 16, 32, 64 or 128 for the
    normalised Hadamard matrix, or your own contiguous `[size, size]` array.
    """
    channel_offset: Array | None
    """An offset for each channel, as contiguous float32 of `[dim]` or `[heads, dim]`.

    A store subtracts it before it divides by `channel_scale` and rotates, and a read adds it back.
    The offsets must be finite.
    """
    channel_scale: Array | None
    """A scale for each channel, as contiguous float32 of `[dim]` or `[heads, dim]`.

    A store divides by it before it rotates, and a read multiplies by it. The scales must be from
    1e-30 to 1e30.
    """


class EncodeOptions(DecodeOptions, total=False):
    """The keyword options of a call that quantizes.

    A row goes through RMSNorm, RoPE, the channel tables and the rotation, in that order, and is
    then quantized. Each stage is optional, and passing None is the same as leaving an option out.
    The keys are those of `DecodeOptions` and `LaunchOptions`, and:

    - `ties`: how `mxfp4` and `kvfp4` round ties: "even", "toward_zero" or "away_from_zero".
    - `search`: the NVFP4 formats' search for block scales: "none", "quick" or "thorough".
    - `clip_mask`: a uint8 output of `[..., dim / 8]`, set where a scaled magnitude is under 6.
    - `norm_weight`, `norm_epsilon`: RMSNorm's weights and epsilon.
    - `rope`, `positions`: RoPE's `(cos, sin)` tables, and each token's position.
    - `rope_pairing`: "adjacent" as in DeepSeek's models, or "halves" as in Llama.
    """

    ties: Literal["even", "toward_zero", "away_from_zero"] | None
    """How `mxfp4` and `kvfp4` round a value that is halfway between two FP4 (E2M1) codes.

    By default `mxfp4` rounds toward zero, and `kvfp4` away from zero.
    """
    search: Literal["none", "quick", "thorough"] | None
    """How hard the NVFP4 formats search for the block scales with the least squared error.

    The default is "none". "quick" tries two scales for each block, and "thorough" tries 25. Reads
    need not know which was used.
    """
    clip_mask: Array | None
    """An output for the FP4 formats, as uint8 of `[..., dim / 8]` with one bit for each value.

    Bit `k % 8` of byte `k // 8` is set where value `k`, once scaled, has a magnitude under 6, which
    is the largest FP4 code.
    """
    norm_weight: Array | None
    """The `[dim]` weights of an RMSNorm, which is applied first. `dim` is at most 4,096."""
    norm_epsilon: float | None
    """The epsilon of the RMSNorm that `norm_weight` asks for. The default is 1e-6."""
    rope: tuple[Array, Array] | None
    """RoPE's `(cos, sin)` tables, each `[positions, pairs]`, where `pairs` is a multiple of 8.

    RoPE rotates `2 * pairs` values of a row, and the rest pass through.
    """
    positions: Array | None
    """Each token's position in the `rope` tables, in the shape of the token axes."""
    rope_pairing: Literal["adjacent", "halves"] | None
    """Which values of a row RoPE rotates, and how they are paired.

    "adjacent", the default, rotates the last `2 * pairs` values, each even one with the next, as
    DeepSeek's models do. "halves" rotates the first `2 * pairs`, value `i` with value `i + pairs`,
    as Llama does.
    """
