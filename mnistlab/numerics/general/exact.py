"""The aten operations that torch may run: they move, select or compare values, or round each once."""

VIEWS = """
    alias as_strided detach diagonal expand lift_fresh narrow permute select slice split split_with_sizes
    squeeze t transpose unbind unfold unsqueeze view unsafe_split unsafe_split_with_sizes _unsafe_view
    _reshape_alias
"""
ALLOCATING = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like new_zeros ones
    ones_like new_ones full full_like new_full eye scalar_tensor fill zero resize resize_as set
    _efficientzerotensor
"""
COPYING = """
    cat stack clone copy _to_copy lift_fresh_copy repeat flip roll rot90 tril triu diag_embed block_diag
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col select_scatter slice_scatter
    diagonal_scatter as_strided_scatter select_backward slice_backward diagonal_backward _local_scalar_dense
    _pack_padded_sequence item
"""
SELECTING = """
    where index _unsafe_index index_select gather take embedding masked_select masked_fill masked_scatter
    masked_scatter_backward index_fill index_copy nonzero argmax argmin searchsorted bucketize threshold
    threshold_backward hardtanh_backward hardshrink hardshrink_backward softshrink_backward
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d max_unpool2d max_unpool3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
"""
COMPARING = """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf signbit any all count_nonzero logical_and logical_or
    logical_xor logical_not is_same_size _assert_async _assert_scalar _assert_tensor_metadata
    _record_function_enter_new _record_function_exit
"""
# `add` and `sub` only without `alpha`, and `round` without `decimals`.
ROUNDING_ONCE = """
    add sub rsub mul div reciprocal neg abs sign sgn copysign floor ceil trunc round frac fmod remainder
    floor_divide nan_to_num nextafter leaky_relu leaky_relu_backward softshrink
"""
# Between +0 and -0, these choose by the instruction set.
EXTREMES = """
    clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin max min amax amin aminmax cummax cummin
    _unique _unique2 unique_consecutive
"""

EXACT = frozenset(f"{VIEWS} {ALLOCATING} {COPYING} {SELECTING} {COMPARING} {ROUNDING_ONCE}".split())
EXACT_BUT_FOR_ZEROS = frozenset(EXTREMES.split())
