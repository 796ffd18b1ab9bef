"""Writes weights in each scheme's layout with torch alone.

A quantizer takes a float32 matrix. It returns the tensors to store, by their names within the
module, and the values that they stand for.
"""

import json

import torch

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LARGEST_INPUT = 48.0


def _nearest(values, table):
    return (values[..., None] - table).abs().argmin(-1)


def _nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def _words(codes, bits):
    """The last dimension as a stream of bits in int32 words."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def _integers(weight, bits, group, symmetric=False):
    """Unsigned codes [N, K], zeros and float16 scales [N, K/g], and their values."""
    groups, top = weight.unflatten(1, (-1, group)), 2**bits - 1
    high = groups.abs().amax(-1) if symmetric else groups.amax(-1)
    low = -high if symmetric else groups.amin(-1)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)[..., None]
    codes = ((groups / scales[..., None]).round() + zeros).clamp(0, top)
    values = (codes - zeros) * scales[..., None].float()
    return codes.flatten(1).long(), zeros[..., 0].long(), scales, values.flatten(1)


def byte_codes(dtype, rows=None, columns=None, key="weight_scale", static=False):
    """One scale for each block of rows x columns. None means all of them."""

    def quantize(weight):
        block = (rows or weight.shape[0], columns or weight.shape[1])
        largest = torch.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        scales = largest / (448 if dtype == E4M3 else 127)
        spread = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
        codes = (weight / spread if dtype == E4M3 else (weight / spread).round()).to(dtype)
        stored = {"weight": codes, key: scales if rows else scales[0, 0]}
        if static:
            stored["input_scale"] = torch.tensor(LARGEST_INPUT / 448)
        return stored, codes.float() * spread

    return quantize


def modelopt_blocks(weight):
    stored, values = byte_codes(E4M3, 128, 128)(weight)
    return stored | dict(weight_scale=stored["weight_scale"][:, None, :, None]), values


def awq(weight):
    codes, zeros, scales, values = _integers(weight, 4, 64)

    def pack(matrix):
        return _words(matrix.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return dict(qweight=pack(codes), qzeros=pack(zeros), scales=scales.T), values


def gptq(bits, group=64, symmetric=False, version=1, shuffle=None):
    """`shuffle` gives a weight's activation order."""

    def quantize(weight):
        width = weight.shape[1]
        order = shuffle(weight) if shuffle else torch.arange(width)
        codes, zeros, scales, values = _integers(weight[:, order], bits, group or width, symmetric)
        places = order.argsort()
        stored = dict(
            qweight=_words(codes[:, places], bits).T,
            qzeros=_words(zeros.T - int(version == 1), bits),
            scales=scales.T,
            g_idx=(places // (group or width)).int(),
        )
        return stored, values[:, places]

    return quantize


def order_by_width(weight):
    """Projections of the same inputs share an order, as they do in GPTQ."""
    return torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))


def order_by_values(weight):
    return weight[0].argsort()


def packed_integers(bits, symmetric=True, shuffle=None):
    """compressed-tensors' pack-quantized, in groups of 32."""

    def quantize(weight):
        order = shuffle(weight) if shuffle else torch.arange(weight.shape[1])
        codes, zeros, scales, values = _integers(weight[:, order], bits, 32, symmetric)
        places = order.argsort()
        stored = dict(weight_packed=_words(codes[:, places], bits), weight_scale=scales)
        if not symmetric:
            stored["weight_zero_point"] = _words(zeros.T, bits).T
        if shuffle:
            stored["weight_g_idx"] = (places // 32).int()
        return stored, values[:, places]

    return quantize


def w4afp8(weight):
    codes, _, scales, values = _integers(weight, 4, 128, symmetric=True)
    stored = dict(
        weight=_nibbles((codes - 8) & 15).view(torch.int8),
        weight_scale_inv=scales.float(),
        input_scale=torch.tensor([LARGEST_INPUT / 448]),
    )
    return stored, values


def _qserve_tiles(codes):
    rows, columns = codes.shape
    tiles = codes.reshape(rows // 32, 2, 2, 8, columns // 32, 2, 4, 4)
    pairs = tiles.permute(0, 4, 3, 6, 5, 2, 7, 1).reshape(rows, columns)
    return _nibbles(pairs).view(torch.int8)


def qoq_by_row(weight):
    codes, zeros, scales, _ = _integers(weight, 4, weight.shape[1])
    offsets = zeros.half() * scales
    stored = dict(qweight=_qserve_tiles(codes), s1_scales=scales[:, 0], s1_szeros=offsets[:, 0])
    return stored, codes * scales.float() - offsets.float()


def qoq_by_group(weight):
    outer = (weight.abs().amax(1, keepdim=True) / 112).half()
    groups = (weight / outer).unflatten(1, (-1, 128))
    inner = ((groups.amax(-1) - groups.amin(-1)) / 15).ceil()
    zeros = (-groups.amin(-1) / inner).round()
    codes = ((groups / inner[..., None]).round() + zeros[..., None]).clamp(0, 15)

    def reorder(matrix):
        return matrix.T.unflatten(1, (-1, 4, 8)).transpose(2, 3).flatten(1).to(torch.int8)

    stored = dict(
        qweight=_qserve_tiles(codes.flatten(1).long()),
        s1_scales=outer[:, 0],
        s2_scales=reorder(inner),
        s2_zeros=reorder(-zeros * inner),
    )
    return stored, ((codes - zeros[..., None]) * inner[..., None]).flatten(1) * outer.float()


def nvfp4(weight):
    groups, overall = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / overall).to(E4M3)
    step = scales.float()[..., None] * overall
    codes = _nearest(groups / step, E2M1)
    stored = dict(
        weight=_nibbles(codes.flatten(1)),
        weight_scale=scales,
        weight_scale_2=overall,
        input_scale=torch.tensor(LARGEST_INPUT / (6 * 448)),
    )
    return stored, (E2M1[codes] * step).flatten(1)


def mxfp4(weight, clips=8):
    """A block's largest value comes to at most `clips` steps."""
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / clips).log2().ceil()
    codes = _nearest(groups / 2**exponents, E2M1)
    stored = dict(weight=_nibbles(codes.flatten(-2)), weight_scale=(exponents[..., 0] + 127).byte())
    return stored, (E2M1[codes] * 2**exponents).flatten(-2)


def nf4(weight):
    """The table is the one of QLoRA's paper: quantiles of the normal distribution."""
    quantile, edge = torch.distributions.Normal(0, 1).icdf, 0.9677083
    sides = [-quantile(torch.linspace(edge, 0.5, 8)), quantile(torch.linspace(edge, 0.5, 9))[:-1]]
    table = torch.cat(sides).sort().values / quantile(torch.tensor(edge))
    blocks = weight.reshape(-1, 64)
    largest = blocks.abs().amax(1, keepdim=True)
    codes = _nearest(blocks / largest, table).flatten()
    state = json.dumps(dict(quant_type="nf4", blocksize=64, shape=weight.shape)).encode()
    stored = {
        "weight": (codes[::2] << 4 | codes[1::2]).byte()[:, None],
        "weight.absmax": largest[:, 0],
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    return stored, (table[codes].view(-1, 64) * largest).view(weight.shape)
