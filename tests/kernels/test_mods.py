"""Scores and masks changed by functions, against `attend` with the same change written out, and against PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import attend, attention_with_stats, dot_product_attention, models, mods, positions, probes, scorers
from attention_jax._kernels import dispatch, tiling
from attention_jax._models.families import blocks
from attention_jax.nn import Sequences
from tests import oracle

RNG = np.random.default_rng(0)
BATCH, LENGTH, HEADS = 2, 37, 4
B, N, T, S = np.ogrid[:BATCH, :HEADS, :LENGTH, :LENGTH]
QKV = [2 * RNG.normal(size=(BATCH, LENGTH, heads, 8)).astype("f") for heads in (HEADS, 2, 2)]
ARRAYS = {"gains": 1 + RNG.random((BATCH, HEADS)), "by_distance": RNG.normal(size=2 * LENGTH), "cap": np.array(6.0)}
DOCUMENTS = np.array([[0] * 16 + [1] * 3 + [2] * 18, [5] * 32 + [1] * 5])
TABLE = RNG.normal(size=(8, HEADS))
close = functools.partial(assert_allclose, rtol=1e-3, atol=2e-4)

pytestmark = pytest.mark.usefixtures("small_blocks")


def own_score(arrays, logits, batch, head, query, key):
    return jnp.sin(logits) + arrays["gains"][batch, head] * logits + jax.nn.relu(arrays["by_distance"][query - key])


def own_mask(batch, head, query, key):
    return (key <= query - 5 * batch) & ((query - key < 12) | (head == 1))


def fused_loss(implementation, qkv, arrays):
    output, rows = attention_with_stats(
        *(qkv[0][:, 7:], *qkv[1:]),
        bias=-0.1 * S,
        query_offset=jnp.asarray(7),
        soft_cap=arrays["cap"],
        score_mod=functools.partial(own_score, arrays),
        mask_mod=own_mask,
        query_segments=DOCUMENTS[:, 7:],
        key_segments=DOCUMENTS,
        implementation=implementation,
    )
    return jnp.sin(output).sum(), rows.entropy


def written_out_loss(qkv, arrays):
    def scorer(query, key):
        capped = arrays["cap"] * jnp.tanh(scorers.scaled_dot(query, key) / arrays["cap"])
        return own_score(arrays, capped, B, N, T, S)

    mask = own_mask(B, N, T, S) & (DOCUMENTS[B, T] == DOCUMENTS[B, S])
    output, weights = attend(*qkv, scorer=scorer, bias=-0.1 * S, mask=mask)
    return jnp.sin(output[:, 7:]).sum(), weights[:, :, 7:]


@pytest.mark.mostly_long
@pytest.mark.parametrize("implementation", ["dense", "blockwise", "blockwise_jvp"])
def test_values_statistics_and_two_derivatives(implementation, float64):
    def derivatives(loss, *arguments):
        return jax.jvp(jax.value_and_grad(loss, (0, 1), has_aux=True), arguments, arguments)

    arguments = ([x.astype(float) for x in QKV], ARRAYS)
    found, found_second = jax.jit(functools.partial(derivatives, functools.partial(fused_loss, implementation)))(
        *arguments
    )
    wanted, wanted_second = jax.jit(functools.partial(derivatives, written_out_loss))(*arguments)
    exact = functools.partial(assert_allclose, rtol=1e-7, atol=1e-9)
    exact(found[0][0], wanted[0][0])
    exact(found[0][1], oracle.entropy(np.asarray(wanted[0][1])))
    jax.tree.map(exact, (found[1], found_second[1]), (wanted[1], wanted_second[1]))


@pytest.mark.mostly_long
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_the_probes_see_the_modified_logits(implementation):
    def run(loss):
        return jax.jit(probes.value_and_grad(loss, has_aux=True))(QKV, ARRAYS)

    _, _, found = run(functools.partial(fused_loss, implementation))
    _, _, wanted = jax.jit(probes.value_and_grad(written_out_loss, has_aux=True, is_real=T[0, 0].T >= 7))(QKV, ARRAYS)
    for name in ("rows", "entropy", "logit_std", "logit_gradient", "weight_gradient"):
        close(*(next(iter(sites.values()))[name] for sites in (found, wanted)), err_msg=name)


INDEX = np.arange(LENGTH)
SHIPPED = {
    "alibi": ({"score_mod": lambda: mods.alibi(4)}, {"bias": -(4.0 ** -(N + 1)) * abs(S - T)}),
    "relative bias, then a gain": (
        {
            "score_mod": lambda: mods.chain(
                mods.relative_bias(TABLE, bidirectional=True, max_distance=9), lambda z, *_: 2 * z
            )
        },
        {
            "scale": 2 * 8**-0.5,
            "bias": lambda: (
                2
                * TABLE[
                    positions.relative_buckets(INDEX, INDEX, bidirectional=True, num_buckets=8, max_distance=9)
                ].transpose(2, 0, 1)
            ),
        },
    ),
    "dilated window": (
        {"mask_mod": lambda: mods.window((3, 1), dilation=4)},
        {"mask": np.isin(S - T, [-12, -8, -4, 0, 4])},
    ),
    "prefix": (
        {"mask_mod": lambda: mods.prefix_lm(np.array([3, 20]))},
        {"mask": (S <= T) | (np.array([3, 20])[B] > S)},
    ),
    "causal documents, or ours": (
        {
            "mask_mod": lambda: mods.any_of(
                mods.all_of(mods.documents(DOCUMENTS), mods.causal()), lambda b, h, q, k: k == 30
            )
        },
        {"mask": (DOCUMENTS[B, T] == DOCUMENTS[B, S]) & (S <= T) | (S == 30)},
    ),
    "neighborhood": (
        {"mask_mod": lambda: mods.neighborhood(6, radius=1)},
        {"mask": np.isin(S - T, [-7, -6, -5, -1, 0, 1, 5, 6, 7]) & (abs(S % 6 - T % 6) < 5)},
    ),
    "-inf hides a key": ({"score_mod": lambda: lambda z, b, h, q, k: jnp.where(k < q, z, -jnp.inf)}, {"mask": S < T}),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_the_usual_ones(name):
    made, written = ({key: x() if callable(x) else x for key, x in options.items()} for options in SHIPPED[name])
    close(dot_product_attention(*QKV, **made), oracle.attention(*QKV, **written))


def test_flex_attention_agrees():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def score_mod(gains, logits, batch, head, query, key):
        return gains[batch, head] * logits - 0.1 * abs(query - key)

    gains = ARRAYS["gains"].astype("f")
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="without torch.compile"):
        theirs = flex_attention(
            *(torch.tensor(x).swapaxes(1, 2) for x in QKV),
            score_mod=functools.partial(score_mod, torch.tensor(gains)),
            block_mask=create_block_mask(own_mask, BATCH, HEADS, LENGTH, LENGTH, device="cpu"),
            enable_gqa=True,
        )
    ours = dot_product_attention(*QKV, score_mod=functools.partial(score_mod, jnp.asarray(gains)), mask_mod=own_mask)
    close(ours, theirs.swapaxes(1, 2))


@pytest.mark.parametrize("hiding", ["mask", "mask_mod", "query_segments"])
def test_hidden_blocks_are_skipped(hiding, monkeypatch):
    """Three documents fill the three blocks on the diagonal, of nine."""
    ids = np.arange(48)[None] // 16
    option = {"mask": (ids[..., None] == ids)[None], "mask_mod": mods.documents(ids), "query_segments": ids}[hiding]
    computed = []
    matmul = tiling.matmul
    monkeypatch.setattr(tiling, "matmul", lambda *x: (jax.debug.callback(lambda: computed.append(1)), matmul(*x))[1])
    x = RNG.normal(size=(1, 48, 1, 3))
    gradient = jax.grad(lambda x: dot_product_attention(x, x, x, **{hiding: option}).sum())(x)
    jax.block_until_ready(gradient)
    jax.effects_barrier()
    assert len(computed) == 2 * 3


@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_nan_behind_a_mask_mod_or_in_a_hidden_keys_score_reaches_nothing(implementation):
    def run(query, key, value):
        options = {"mask_mod": lambda b, h, q, k: k < q - 20, "score_mod": lambda z, b, h, q, k: z * jnp.log(q - k)}
        attention = functools.partial(dot_product_attention, **options, implementation=implementation)
        return jax.value_and_grad(lambda *x: attention(*x).sum(), (0, 1, 2))(query, key, value)

    poisoned = [x.copy() for x in QKV]
    poisoned[0][:, :21] = poisoned[1][:, 16:] = poisoned[2][:, 16:] = np.nan
    jax.tree.map(functools.partial(assert_allclose, equal_nan=False), jax.jit(run)(*poisoned), jax.jit(run)(*QKV))


# Each takes four numbers, a logit and the distance back to its key, and is not finite for some later key.
ONLY_FOR_EARLIER_KEYS = {
    "logarithm": lambda w, z, d: z - w[0] * jnp.log1p(w[1] * d),
    "power": lambda w, z, d: z * w[0] - (d + 1.0) ** w[1],
    "overflow": lambda w, z, d: z * jnp.exp(-9 * w[0] * d) + w[1] / (d + 1),
    "network": lambda w, z, d: z + w[2:] @ jax.nn.softplus(w.reshape(2, 2) @ jnp.log(jnp.array([d + 1, d + 2]))),
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("implementation", ["blockwise", "dense", "blockwise_jvp"])
@pytest.mark.parametrize("name", ONLY_FOR_EARLIER_KEYS)
def test_hidden_keys_do_not_poison_the_gradient_of_its_arrays(name, implementation):
    def loss(weights, query, *, is_fused):
        function = functools.partial(ONLY_FOR_EARLIER_KEYS[name], weights)
        if is_fused:
            options = {"score_mod": lambda z, b, h, q, k: function(z, q - k), "implementation": implementation}
            return jnp.sin(dot_product_attention(query, *QKV[1:], is_causal=True, **options)).sum()

        def scorer(query, key):
            return jnp.vectorize(function)(scorers.scaled_dot(query, key), abs(T - S))

        return jnp.sin(attend(query, *QKV[1:], is_causal=True, scorer=scorer).output).sum()

    found, wanted = (
        jax.jit(jax.grad(functools.partial(loss, is_fused=x), (0, 1)))(jnp.array([0.6, 0.5, 0.3, -0.4]), QKV[0])
        for x in (True, False)
    )
    jax.tree.map(functools.partial(close, equal_nan=False), found, wanted)


SHORT = np.linspace(0, 1, 9, dtype="f")


def short(index):
    return jnp.asarray(SHORT)[index]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda z, b, h, q, k: z * jnp.ones(3)[h]}, r"axis 0 of an array of shape \(3,\), at .*head 3"),
        ({"score_mod": lambda z, b, h, q, k: z + short(q - k), "is_causal": True}, "query 36, key 0"),
        ({"score_mod": lambda z, b, h, q, k: z + short(k // 4), "mask": S <= T}, "key 36"),
        ({"score_mod": lambda z, b, h, q, k: z + jnp.ones((9, 1, 4))[k, None, :, h].sum()}, "key 36"),
        ({"mask_mod": lambda b, h, q, k: (k <= q) & (short(q) == short(k))}, "mask_mod reads outside"),
        ({"mask_mod": mods.all_of(mods.documents(DOCUMENTS[:, :9]), own_mask)}, "mask_mod reads outside"),
        ({"mask_mod": mods.documents(DOCUMENTS), "query_offset": 1}, "37 positions, but the last query is at 37"),
    ],
)
def test_a_read_past_the_end_is_refused_even_under_jit(options, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(functools.partial(dot_product_attention, **options)).trace(*QKV)


@pytest.mark.parametrize(
    ("bias", "limits"),
    [
        (lambda d: short(d), {"local_window_size": (8, 0)}),
        (lambda d: short(d), {"mask": (S <= T) & (T - S < 9)}),
        (lambda d: jnp.where(d < 9, short(d), 0), {"is_causal": True}),
        (lambda d: (d < 9) * short(d), {"is_causal": True}),
    ],
)
def test_a_read_past_the_end_that_changes_nothing_is_taken(bias, limits):
    found = dot_product_attention(*QKV, score_mod=lambda z, b, h, q, k: z + bias(q - k), **limits)
    close(found, oracle.attention(*QKV, bias=(T - S < 9) * (T - S) / 8, **limits))


def test_a_query_past_the_keys_is_in_no_document():
    found = dot_product_attention(*QKV, mask_mod=mods.documents(DOCUMENTS), query_offset=jnp.asarray(30))
    assert np.array_equal(np.any(found, axis=(0, 2, 3)), INDEX < 7)


def test_fewer_queries_than_keys_need_an_offset_only_if_their_index_is_read():
    last = (QKV[0][:, -1:], *QKV[1:])
    for options in ({"score_mod": mods.alibi(HEADS)}, {"mask_mod": own_mask}):
        with pytest.raises(ValueError, match="1 queries and 37 keys it needs query_offset"):
            dot_product_attention(*last, **options)
    close(dot_product_attention(*last, mask_mod=lambda b, h, q, k: k < 5), oracle.attention(*last, mask=S < 5))


def test_a_function_is_compiled_once_but_sees_what_it_closes_over_change():
    def run(number, array):
        return dot_product_attention(*QKV, score_mod=lambda z, b, h, q, k: z * number + array[h] * k)

    run(1.0, jnp.zeros(HEADS))
    ramp = jnp.arange(HEADS) / 10
    programs = dispatch._in_plain_jax._cache_size()
    close(run(1.0, ramp), oracle.attention(*QKV, bias=N * S / 10))
    assert dispatch._in_plain_jax._cache_size() == programs
    close(run(2.0, ramp), oracle.attention(*QKV, bias=N * S / 10, scale=2 * 8**-0.5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "must return one boolean"),
        ({"score_mod": lambda z, b, h, q, k: z + jnp.ones(3)}, TypeError, r"returned float32\[3\]"),
        ({"score_mod": lambda z, b, h, q, k: z + TABLE[0, h]}, TypeError, "JAX arrays but not NumPy"),
        ({"mask_mod": lambda b, h, q, k: k <= q and k > 0}, TypeError, "jnp.where, & and |"),
        ({"mask_mod": S < T}, TypeError, "pass an array as mask"),
        ({"mask_mod": mods.alibi(4)}, TypeError, "was given a score_mod"),
        ({"mask_mod": mods.all_of(mods.documents(DOCUMENTS[:, :9]))}, ValueError, "for 9 keys, but the call has 37"),
        ({"score_mod": mods.alibi(2)}, ValueError, "2 heads"),
        ({"key_segments": DOCUMENTS}, ValueError, "needs query_segments"),
        ({"query_segments": DOCUMENTS[0]}, ValueError, r"needs \(2, 37\)"),
        ({"query_segments": 1.0 * DOCUMENTS}, TypeError, "must hold integers"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        dot_product_attention(*QKV, **options)


def packed(length):
    places = np.arange(length)[None].repeat(2, 0)
    segments = places // np.array([[length // 3], [length // 2]])
    positions = places % np.array([[length // 3], [length // 2]])
    return Sequences(places % 7, places < length - 2, positions, segments)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["alibi", "t5"])
def test_our_packed_models_with_relative_positions_need_no_square_array(kind, monkeypatch):
    config = models.ModelConfig(positions=kind, width=8, num_heads=2, mlp_dim=8, encoder_layers=1, decoder_layers=1)
    model = models.build(config, vocab_size=7)

    def step():
        return jax.jit(jax.value_and_grad(lambda model, tokens: jnp.sin(model(tokens, tokens)).sum()))

    assert "1040x1040" not in step().lower(model, packed(1040)).as_text()
    with_bias = step()(model, packed(20))
    monkeypatch.setattr(blocks, "_LARGEST_BIAS", 0)
    jax.tree.map(close, step()(model, packed(20)), with_bias)
