"""Cases for the general engine: every primitive, and the decompositions that torch.nn's layers rest on."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn

from mnistlab.numerics.general import PortableMode
from mnistlab.numerics.general.updates import NAMES

aten = torch.ops.aten
ROWS, LINE, IMAGES, VOLUME, TOKENS = (9, 7), (3, 4, 37), (3, 4, 11, 9), (2, 4, 5, 7, 6), (3, 5, 8)
LABELS = torch.arange(9) * 5 % 7
IN_PLACE = (torch.relu_, torch.sigmoid_, aten.gelu_, aten.silu_, aten.hardswish_, F.hardtanh_)
RANKS = {1: LINE, 2: IMAGES, 3: VOLUME}


def each(names, *args, home=F, scale=1.0, **kwargs):
    """Several functions of one tensor, side by side."""
    return lambda x: [getattr(home, name)(x * scale, *args, **kwargs) for name in names.split()]


def layer(kind, *args, call=None, **kwargs):
    """Built under the mode, so that its initialiser counts, and so do its parameters' gradients."""

    def run(*inputs):
        module = kind(*args, **kwargs)
        return call(module, *inputs) if call else module(*inputs), Parameters(module)

    return run


class Parameters:
    def __init__(self, module):
        self.module = module


def in_both_modes(module, x):
    return module(x), module.eval()(x)


def masked(module, x, y):
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    return module(x, y, tgt_mask=causal, src_key_padding_mask=padding), module.eval()(x, y)


def packed(module, x):
    return module(rnn.pack_padded_sequence(x, [5, 3, 2], batch_first=True))[0].data, module(x)


def losses(x, y):
    signs, shares = LABELS % 2 * 2 - 1, y.softmax(1)
    return [
        *(f(x, y) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss)),
        F.cross_entropy(x, LABELS, y[0].detach().abs(), ignore_index=3, label_smoothing=0.1),
        F.cross_entropy(x, shares),
        F.cross_entropy(x.view(1, 9, 7, 1), LABELS[:7].view(1, 7, 1), reduction="none"),
        F.binary_cross_entropy(x.sigmoid(), shares.detach()),
        F.binary_cross_entropy_with_logits(x, shares),
        F.kl_div(x.log_softmax(1), shares, reduction="batchmean"),
        F.gaussian_nll_loss(x, y, shares),
        F.soft_margin_loss(x, y.detach().sign()),
        F.multilabel_soft_margin_loss(x, shares),
        F.multi_margin_loss(x, LABELS),
        F.multilabel_margin_loss(x, torch.tensor([[2, 5, -1, 0, 0, 0, 0]] * 9)),
        F.cosine_embedding_loss(x, y, signs),
        F.hinge_embedding_loss(x[:, 0], signs),
        F.margin_ranking_loss(x[:, 0], y[:, 0], signs),
        F.triplet_margin_loss(x, y, y.flip(0)),
        F.ctc_loss(x.log_softmax(1)[:, None], torch.tensor([[1, 1, 4]]), [8], [3]),
    ]


def samplers(x):
    chances, init = x.sigmoid().detach(), nn.init
    draws = [
        torch.rand(9),
        torch.randn(9),
        torch.rand_like(x),
        torch.randn_like(x),
        torch.normal(chances, 2.0),
    ]
    draws += [chances.bernoulli(), chances.multinomial(3), chances.multinomial(9, True), torch.randperm(9)]
    draws += [
        torch.randint(9, (9,)),
        torch.randint_like(x, 9),
        torch.empty(9).random_(9),
        torch.empty(9).log_normal_(),
    ]
    draws += [f(torch.empty(9, 7)) for f in (init.trunc_normal_, init.orthogonal_, init.xavier_normal_)]
    draws += [F.gumbel_softmax(x), F.dropout(x), F.alpha_dropout(x, 0.5, True), F.rrelu(x, training=True)]
    return [*draws, torch.native_dropout(x, 0.3, True)]


def updates(x, y):
    """Every operation on lists, each in-place step, and the fused optimizers."""
    a, b, found = x.detach().abs() + 1, y.detach().abs() + 1, [x * y]
    operands = dict.fromkeys(["sqrt", "rsqrt", "neg", "abs", "sign", "reciprocal", "zero", "norm", "max"], ())
    operands |= {"addcmul": ([b], [a], 0.3), "addcdiv": ([b], [a], [0.3]), "lerp": ([b], 0.7)}
    for name in NAMES:
        target = [a.clone()]
        found += getattr(torch, f"_foreach_{name}")(target, *operands.get(name.rstrip("_"), ([b],)))
    for kind, options in (
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ):
        optimizer = kind([weight := a.clone()], 0.1, fused=True, weight_decay=0.1, **options)
        for weight.grad in (b, a):
            optimizer.step()
        found.append(weight)
    for c, d in ((a, b), (a.T, b.T)):  # the quick forms, and the others
        found += [c.addcmul(d, d, value=0.3), c.addcdiv(c, d), c.lerp(d, 0.3)]
    return [*found, a.clone().sub_(b, alpha=0.3), a.sub(b, alpha=0.3)]


def rarities(x):
    shapes, weight = x.detach().exp()[0].flatten(), x[:, :, :2, :2]
    inner = torch._convolution(x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, *[False] * 4)
    return [inner, torch._standard_gamma(shapes), torch._sample_dirichlet(shapes), x.clone().relu_()]


# A function of tensors, and their shapes.
CASES = {
    "activations": (each("relu relu6 elu selu celu gelu silu mish hardswish hardsigmoid leaky_relu"), IMAGES),
    "more activations": (each("softplus softsign logsigmoid tanhshrink softshrink hardshrink glu"), VOLUME),
    "gelu by tanh": (partial(F.gelu, approximate="tanh"), IMAGES),
    "prelu": (layer(nn.PReLU, 4), IMAGES),
    "curves": (
        each("exp expm1 exp2 sigmoid tanh sinh cosh asinh sin cos tan atan erf erfc", home=torch),
        ROWS,
    ),
    "curves within 1": (each("asin acos atanh erfinv log1p", home=torch, scale=0.24), ROWS),
    "logarithms": (lambda x: each("log log2 log10 sqrt rsqrt acosh", home=torch)(x.abs() + 1), ROWS),
    "float64": (lambda x: [*each("exp sin tanh sum", home=torch)(x.double()), x.double().abs() ** 0.3], ROWS),
    "powers": (
        lambda x, y: [x**3, x**-2, x.abs() ** 1.7, 2**x, x.abs() ** y, x.atan2(y), x.hypot(y)],
        ROWS,
        ROWS,
    ),
    "scaled sums": (
        lambda x, y: [x.add(y, alpha=0.3), x.sub(y, alpha=0.3), torch.rsub(x, y, alpha=0.3)],
        ROWS,
        (7,),
    ),
    "three operands": (
        lambda x, y: [x.addcmul(y, y, value=0.3), x.addcdiv(x, y), x.lerp(y, 0.3)],
        ROWS,
        ROWS,
    ),
    "ranges": (
        lambda x: [
            torch.arange(0.1, 3, 0.3),
            torch.linspace(-1, 3, 11),
            torch.logspace(0, 1, 5),
            x * x.allclose(x),
        ],
        ROWS,
    ),
    "reductions": (each("sum mean var std var_mean std_mean logsumexp", (0, 2, 3), home=torch), IMAGES),
    "along an axis": (each("softmax log_softmax cumsum cumprod prod sort median", 1, home=torch), IMAGES),
    "along an axis but cumprod": (each("softmax log_softmax cumsum prod sort median", 1, home=torch), IMAGES),
    "norms": (
        lambda x: [
            x.norm(),
            x.norm(1, 1),
            F.normalize(x, 3),
            x.topk(3),
            x.kthvalue(2),
            torch.cdist(x, x + 1),
        ],
        ROWS,
    ),
    "products": (
        lambda a, b: [
            a @ b,
            a.addmm(a @ b, b.T),
            a @ b[:, 0],
            a[0] @ a[1],
            a[0].vdot(a[1]),
            a[:, 0].addmv(a, a[0]),
        ],
        (5, 301),
        (301, 19),
    ),
    "batched products": (
        lambda a: [torch.einsum("bik,bjk->bij", a, a), a.baddbmm(a @ a.mT, a), a[0].addbmm(a @ a.mT, a)],
        LINE,
    ),
    "long products": (
        lambda a, bias: [F.linear(a, a, bias), F.linear(a[:, :700], a[:, 9:709], bias)],
        (5, 1700),
        (5,),
    ),
    "winograd": (layer(nn.Conv2d, 19, 21, 3), (9, 19, 14, 11)),
    "in place": (lambda x: [f(x * 1) for f in IN_PLACE], IMAGES),
    "float64 averages": (lambda x: each("mean sigmoid", home=torch)(x.double()), ROWS),
    "pooling one image": (each("max_pool2d avg_pool2d adaptive_avg_pool2d", 3), LINE),
    "large hardswish": (F.hardswish, (200, 171)),
    "bilinear": (layer(nn.Bilinear, 7, 7, 3), ROWS, ROWS),
    "layer norm": (layer(nn.LayerNorm, (11, 9)), IMAGES),
    "other norms": (
        layer(lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.RMSNorm(9), nn.LocalResponseNorm(3))),
        IMAGES,
    ),
    "instance norm": (
        layer(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True, call=in_both_modes),
        IMAGES,
    ),
    "weight norm": (layer(lambda: parametrizations.weight_norm(nn.Linear(7, 5))), ROWS),
    "spectral norm": (layer(lambda: parametrizations.spectral_norm(nn.Linear(7, 5))), ROWS),
    "transformer": (
        layer(nn.Transformer, 8, 2, 1, 1, 12, 0.0, batch_first=True, call=masked),
        TOKENS,
        TOKENS,
    ),
    **{
        kind.__name__: (layer(kind, 8, 5, 2, batch_first=True, bidirectional=True, call=packed), TOKENS)
        for kind in (nn.LSTM, nn.GRU, nn.RNN)
    },
    "embeddings": (
        lambda w: [
            F.embedding(LABELS, w, 1),
            F.embedding_bag(LABELS.view(3, 3), w),
            F.embedding_bag(LABELS.view(3, 3), w, mode="sum", per_sample_weights=w[:3, :3]),
        ],
        ROWS,
    ),
    "indexing": (
        lambda x: [
            x[LABELS],
            x.index_select(0, LABELS),
            x.gather(1, LABELS.view(3, 3)),
            x.take(LABELS),
            x.scatter(1, LABELS[:, None], 2.0),
            x.unfold(0, 3, 2),
        ],
        ROWS,
    ),
    "unfold": (lambda x: F.fold(F.unfold(x, 3, padding=1), (11, 9), 3, padding=1), IMAGES),
    "bicubic": (
        lambda x: [
            F.interpolate(x, (7, 13), mode=mode, antialias=smooth)
            for mode, smooth in (("bicubic", False), ("bicubic", True), ("bilinear", True))
        ],
        IMAGES,
    ),
    "grid sample": (
        lambda x, at: F.grid_sample(x, F.affine_grid(at / 3, x.shape, False), align_corners=False),
        IMAGES,
        (3, 2, 3),
    ),
    "grid sample 3d": (
        lambda x, at: F.grid_sample(x, at / 3, padding_mode="reflection", align_corners=True),
        VOLUME,
        (2, 3, 2, 4, 3),
    ),
    "fractional pooling": (
        lambda x: [F.fractional_max_pool3d(x, 2, 3), F.fractional_max_pool2d(x[0], 2, 3)],
        VOLUME,
    ),
    "losses": (losses, ROWS, ROWS),
    "samplers": (samplers, ROWS),
    "updates": (updates, ROWS, ROWS),
    "rarities": (rarities, IMAGES),
}
for rank, shape in RANKS.items():
    options = {"stride": 2, "padding": 1, "groups": 2}
    pools = f"max_pool{rank}d avg_pool{rank}d adaptive_avg_pool{rank}d adaptive_max_pool{rank}d"
    modes = ("nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[rank - 1])
    CASES |= {
        f"conv{rank}d": (layer(getattr(nn, f"Conv{rank}d"), 4, 6, 3, **options), shape),
        f"transposed conv{rank}d": (
            layer(getattr(nn, f"ConvTranspose{rank}d"), 4, 6, 3, output_padding=1, **options),
            shape,
        ),
        f"batch norm {rank}d": (layer(getattr(nn, f"BatchNorm{rank}d"), 4, call=in_both_modes), shape),
        f"pooling {rank}d": (each(pools, 3), shape),
        f"padding {rank}d": (
            lambda x, n=rank: [F.pad(x, (2, 1) * n, mode) for mode in ("reflect", "replicate", "circular")],
            shape,
        ),
        f"interpolation {rank}d": (
            lambda x, modes=modes: [F.interpolate(x, scale_factor=1.7, mode=mode) for mode in modes],
            shape,
        ),
    }
NEW_IN_TORCH_2_16 = {
    "tricubic": (
        lambda x, at: [
            F.grid_sample(x, at / 3, "bicubic", mode, False) for mode in ("zeros", "border", "reflection")
        ],
        VOLUME,
        (2, 3, 2, 4, 3),
    ),
    "by area": (
        lambda x: [x * 1, *(F.interpolate(x.detach(), to, mode="inter-area") for to in ((4, 5), (7, 13)))],
        IMAGES,
    ),
}
CASES |= NEW_IN_TORCH_2_16
CASES = {f"general {name}": case for name, case in CASES.items()}


def portably(name, values):
    """Its outputs, then the gradients of its inputs and parameters; and any obstacle."""
    function, *shapes = CASES[name]
    with torch.random.fork_rng([]), PortableMode().active() as mode:
        torch.manual_seed(0)
        inputs = [torch.tensor(values(*shape, seed=i), requires_grad=True) for i, shape in enumerate(shapes)]
        found = torch.utils._pytree.tree_leaves(function(*inputs))
        inputs += [p for each in found if isinstance(each, Parameters) for p in each.module.parameters()]
        outputs = [y for y in found if isinstance(y, torch.Tensor)]
        ends = [y for y in outputs if y.requires_grad]
        upstream = [torch.tensor(values(*y.shape, seed=9)).to(y.dtype) for y in ends]
        gradients = torch.autograd.grad(ends, inputs, upstream, materialize_grads=True)
    return [x.detach().numpy() for x in (*outputs, *gradients)], mode.obstacle
