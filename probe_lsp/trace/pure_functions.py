"""The closed set of torch's functions that a trace may name. None touches anything but its own arguments."""

import re

NAMESPACES = ("torch", "torch.Tensor", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft")
OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
DTYPES = frozenset(
    """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 float8_e4m3fn float8_e5m2
    float8_e4m3fnuz float8_e5m2fnuz""".split()  # noqa: SIM905
)
CONSTANTS = DTYPES | {"strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"}

_OPERATORS = """abs add and div floordiv getitem invert matmul mod mul neg or pos pow setitem sub truediv xor"""
_ELEMENTWISE = """abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh bessel_j0 bessel_j1 bessel_y0 bessel_y1 ceil clamp clamp_max clamp_min clip complex conj
    conj_physical copysign cos cosh deg2rad digamma div divide entr eq erf erfc erfcx erfinv exp exp2 expit expm1
    float_power floor floor_divide fmax fmin fmod frac gammainc gammaincc gammaln ge gt heaviside hypot i0 i0e i1 i1e
    igamma igammac imag isfinite isinf isnan ldexp le lerp lgamma log log10 log1p log2 log_ndtr logaddexp logaddexp2
    logical_and logical_not logical_or logit lt maximum minimum modified_bessel_i0 modified_bessel_i1 modified_bessel_k0
    modified_bessel_k1 mul multigammaln multiply mvlgamma nan_to_num ndtr ndtri ne neg negative polar polygamma pow psi
    rad2deg real reciprocal remainder round rsqrt rsub sgn sign sin sinc sinh sqrt square sub subtract tan tanh
    true_divide trunc where xlog1py xlogy zeta"""
_ACTIVATIONS = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_sigmoid_forward
    log_softmax logsigmoid mish prelu relu relu6 selu sigmoid silu softmax softmin softplus softshrink softsign
    tanhshrink threshold _log_softmax _prelu_kernel _safe_softmax _softmax"""
_REDUCTIONS = """all amax amin aminmax any argmax argmin argsort corrcoef cov cummax cummin cumprod cumsum
    cumulative_trapezoid diff dist kthvalue logcumsumexp logsumexp max mean median min nanmean nanmedian nanquantile
    nansum norm prod quantile renorm sort std std_mean sum topk trace trapezoid var var_mean"""
_LINEAR_ALGEBRA = """addbmm addmm addmv addr baddbmm bilinear bmm cdist cholesky cholesky_ex cholesky_inverse
    cholesky_solve cosine_similarity cross det dot eig eigh eigvals eigvalsh einsum fft fft2 fftn ifft ifft2 ifftn inner
    inv inv_ex inverse irfft irfft2 irfftn kron linear logdet lstsq lu_factor lu_factor_ex matmul matrix_exp matrix_norm
    matrix_power mm multi_dot mv outer pairwise_distance pdist pinv pinverse qr rfft rfft2 rfftn slogdet solve solve_ex
    solve_triangular stft svd svdvals tensordot vdot vecdot vector_norm _cdist_forward _euclidean_dist _linalg_det
    _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd _pdist_forward"""
_LAYERS = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d affine_grid avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d convolution cudnn_batch_norm dropout embedding embedding_bag fold grid_sample
    grid_sampler_2d grid_sampler_3d group_norm gru gru_cell gumbel_softmax instance_norm interpolate layer_norm
    linear_cross_entropy local_response_norm lp_pool1d lp_pool2d lstm lstm_cell max_pool1d max_pool1d_with_indices
    max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices multi_head_attention_forward native_batch_norm
    native_dropout native_group_norm native_layer_norm normalize rms_norm rnn_relu rnn_tanh scaled_dot_product_attention
    upsample_bilinear2d _adaptive_avg_pool2d _fused_rms_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu _weight_norm
    _weight_norm_interface"""
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss
    gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    multilabel_soft_margin_loss nll_loss nll_loss2d_forward nll_loss_forward poisson_nll_loss smooth_l1_loss
    soft_margin_loss triplet_margin_loss _ctc_loss"""
_MOVES = """alias cat chunk clone concat constant_pad_nd contiguous copy detach diag diag_embed diagonal expand
    expand_as fill flatten flip gather hstack index index_add index_copy index_fill index_put index_select lift_fresh
    masked_fill masked_scatter masked_select movedim narrow pad permute pixel_shuffle pixel_unshuffle repeat
    repeat_interleave reshape reshape_as roll scatter scatter_add scatter_reduce select slice split split_with_sizes
    squeeze stack t take_along_dim to transpose tril triu type_as unbind unflatten unfold unsqueeze view view_as
    view_as_complex view_as_real vstack _to_copy _unsafe_view"""
_FACTORIES = """arange empty empty_like empty_strided full full_like linspace logspace new_empty new_full new_ones
    new_zeros normal ones ones_like scalar_tensor zeros zeros_like"""
# Their derivatives, for a fault whose forward call was not kept. None of these takes an index.
_DERIVATIVES = """elu_backward gelu_backward logit_backward sigmoid_backward silu_backward softplus_backward
    tanh_backward threshold_backward _log_softmax_backward_data _softmax_backward_data"""

_FAMILIES = (_ELEMENTWISE, _ACTIVATIONS, _REDUCTIONS, _LINEAR_ALGEBRA, _LAYERS, _LOSSES, _MOVES, _FACTORIES)
NAMES = frozenset(
    [name + in_place for name in " ".join([*_FAMILIES, _DERIVATIVES]).split() for in_place in ("", "_")]
    + [f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")]
)
_ATEN = re.compile(r"torch\.ops\.aten\.(?:linalg_|special_|_foreach_)?(\w+)\.[A-Za-z]\w*", re.ASCII)


def is_pure(function: str) -> bool:
    if operator := _ATEN.fullmatch(function):
        return operator[1] in NAMES
    namespace, _, name = function.rpartition(".")
    return namespace in NAMESPACES and name in NAMES


def is_optimizer(function: str) -> bool:
    namespace, _, name = function.rpartition(".")
    return namespace == "torch.optim" and name in OPTIMIZERS
