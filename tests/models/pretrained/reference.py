"""T5 and GPT-2 in float64 NumPy, one sentence at a time, on random tensors with the published names and shapes.

Nothing here uses the package, so that a mistake in the package cannot cancel itself out.
"""

import math

import numpy as np

VOCABULARY, WIDTH, HEADS, HIDDEN = 19, 16, 2, 20
# T5's heads do not add up to its width, and its two stacks differ in depth.
T5_HEAD, T5_LAYERS, BUCKETS, MAX_DISTANCE = 6, {"encoder": 3, "decoder": 2}, 8, 10
GPT2_LAYERS, GPT2_POSITIONS = 2, 32


def _random_tensors(shapes):
    """No gain is 1 and no bias is 0. The embeddings are so small that the first norm's epsilon shows in the logits."""
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        std = 0.02 if name in ("shared.weight", "wte.weight", "wpe.weight") else 0.3
        mean = 1 if len(shape) == 1 and name.endswith("weight") else 0
        tensors[name] = rng.normal(mean, std, shape).astype(np.float32)
    return tensors


def _attend(query, key, value, bias):
    """Takes [length, heads · size] arrays, and a bias that broadcasts to [heads, queries, keys]."""
    query, key, value = (x.reshape(len(x), HEADS, -1).swapaxes(0, 1) for x in (query, key, value))
    scores = query @ key.mT + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.concatenate(weights / weights.sum(axis=-1, keepdims=True) @ value, axis=-1)


def _causal_bias(length):
    return np.where(np.tri(length, dtype=bool), 0, -np.inf)


def _gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def t5_tensors(*, flan):
    """Kernels are [outputs, inputs]. Flan-T5 has a gated feed-forward layer and an output layer of its own."""
    shapes = {"shared.weight": (VOCABULARY, WIDTH)}
    if flan:
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for stack, layers in T5_LAYERS.items():
        shapes[f"{stack}.final_layer_norm.weight"] = (WIDTH,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (BUCKETS, HEADS)
        attentions = ["SelfAttention"] if stack == "encoder" else ["SelfAttention", "EncDecAttention"]
        for block in range(layers):
            for index, attention in enumerate(attentions):
                layer = f"{stack}.block.{block}.layer.{index}"
                shapes[f"{layer}.layer_norm.weight"] = (WIDTH,)
                shapes |= {f"{layer}.{attention}.{name}.weight": (HEADS * T5_HEAD, WIDTH) for name in "qkv"}
                shapes[f"{layer}.{attention}.o.weight"] = (WIDTH, HEADS * T5_HEAD)
            layer = f"{stack}.block.{block}.layer.{len(attentions)}"
            shapes[f"{layer}.layer_norm.weight"] = (WIDTH,)
            for name in ("wi_0", "wi_1") if flan else ("wi",):
                shapes[f"{layer}.DenseReluDense.{name}.weight"] = (HIDDEN, WIDTH)
            shapes[f"{layer}.DenseReluDense.wo.weight"] = (WIDTH, HIDDEN)
    # The original T5 files hold this table, though the model never reads it.
    shapes["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = (BUCKETS, HEADS)
    return _random_tensors(shapes)


def _t5_bucket(query, key, bidirectional):
    """Near keys have a bucket each and far ones share buckets. In the encoder, later keys use the upper half."""
    count = BUCKETS // 2 if bidirectional else BUCKETS
    first = count if bidirectional and key > query else 0
    distance = abs(key - query) if bidirectional else max(query - key, 0)
    exact = count // 2
    if distance < exact:
        return first + distance
    return first + min(count - 1, exact + int(math.log(distance / exact, MAX_DISTANCE / exact) * (count - exact)))


def t5_logits(tensors, source, inputs, *, flan):
    def weight(name):
        return tensors[f"{name}.weight"].astype(np.float64)

    def norm(name, x):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * weight(name)

    def attention(name, x, memory, bias):
        query = x @ weight(f"{name}.q").T
        key = memory @ weight(f"{name}.k").T
        value = memory @ weight(f"{name}.v").T
        return _attend(query, key, value, bias) @ weight(f"{name}.o").T

    def feed_forward(name, x):
        if flan:
            hidden = _gelu(x @ weight(f"{name}.wi_0").T) * (x @ weight(f"{name}.wi_1").T)
        else:
            hidden = np.maximum(x @ weight(f"{name}.wi").T, 0)
        return hidden @ weight(f"{name}.wo").T

    def run(stack, ids, encoded=None):
        is_encoder = stack == "encoder"
        buckets = [[_t5_bucket(query, key, is_encoder) for key in range(len(ids))] for query in range(len(ids))]
        bias = weight(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias").T[:, buckets]
        if not is_encoder:
            bias = bias + _causal_bias(len(ids))
        x = weight("shared")[ids]
        for block in range(T5_LAYERS[stack]):
            layer = f"{stack}.block.{block}.layer"
            normed = norm(f"{layer}.0.layer_norm", x)
            x = x + attention(f"{layer}.0.SelfAttention", normed, normed, bias)
            if not is_encoder:
                x = x + attention(f"{layer}.1.EncDecAttention", norm(f"{layer}.1.layer_norm", x), encoded, 0)
            last = f"{layer}.{1 if is_encoder else 2}"
            x = x + feed_forward(f"{last}.DenseReluDense", norm(f"{last}.layer_norm", x))
        return norm(f"{stack}.final_layer_norm", x)

    hidden = run("decoder", inputs, run("encoder", source))
    return hidden @ weight("lm_head").T if flan else hidden * WIDTH**-0.5 @ weight("shared").T


def gpt2_tensors():
    """Kernels are [inputs, outputs], and `c_attn` holds those of the query, the key and the value."""
    kernels = {
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    layers = {"ln_f": (WIDTH,)}
    for block in range(GPT2_LAYERS):
        layers |= {
            f"h.{block}.{name}": shape for name, shape in (kernels | {"ln_1": (WIDTH,), "ln_2": (WIDTH,)}).items()
        }
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (GPT2_POSITIONS, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    # The published file stores each block's causal mask beside the weights.
    masks = {
        f"h.{block}.attn.bias": np.tri(GPT2_POSITIONS, dtype=np.float32)[None, None] for block in range(GPT2_LAYERS)
    }
    return _random_tensors(shapes) | masks


def gpt2_logits(tensors, ids):
    tensors = {name: x.astype(np.float64) for name, x in tensors.items()}

    def linear(name, x):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def norm(name, x):
        standardized = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
        return standardized * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][ids] + tensors["wpe.weight"][: len(ids)]
    for block in (f"h.{index}" for index in range(GPT2_LAYERS)):
        query, key, value = np.split(linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), 3, axis=-1)
        mixed = _attend(query / math.sqrt(WIDTH / HEADS), key, value, _causal_bias(len(ids)))
        x = x + linear(f"{block}.attn.c_proj", mixed)
        x = x + linear(f"{block}.mlp.c_proj", _gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x) @ tensors["wte.weight"].T
