"""Attention and its gradients in float64 NumPy, for `check`. It shares no code with the back ends."""

import numpy as np


def output_and_gradients(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, upstream: np.ndarray, bias: np.ndarray
) -> list[np.ndarray]:
    """Returns the output and the gradients at the queries, keys, values and bias, for one example at the usual scale.

    Args:
        query: [T,N,H].
        key: [S,K,H].
        value: [S,K,Hv].
        upstream: The gradient at the output, [T,N,Hv].
        bias: [N,T,S] or [T,S], with -inf at the hidden keys. Its gradient is [N,T,S].
    """
    query, key, value, upstream = (np.asarray(x, np.float64) for x in (query, key, value, upstream))
    output, grad_query, grad_key, grad_value = (np.zeros_like(x) for x in (upstream, query, key, value))
    grad_bias = np.zeros((query.shape[1], len(query), len(key)))
    bias = np.broadcast_to(bias, grad_bias.shape)
    scale = query.shape[-1] ** -0.5
    for head in range(query.shape[1]):
        key_head = head * key.shape[1] // query.shape[1]
        logits = scale * query[:, head] @ key[:, key_head].T + bias[head]
        top = logits.max(axis=1, keepdims=True)
        weights = np.exp(logits - np.where(top == -np.inf, 0, top))
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
        output[:, head] = weights @ value[:, key_head]
        grad_weights = upstream[:, head] @ value[:, key_head].T
        grad_logits = weights * (grad_weights - np.sum(weights * grad_weights, axis=1, keepdims=True))
        grad_bias[head] = grad_logits
        grad_query[:, head] = scale * grad_logits @ key[:, key_head]
        grad_key[:, key_head] += scale * grad_logits.T @ query[:, head]
        grad_value[:, key_head] += weights.T @ upstream[:, head]
    return [output, grad_query, grad_key, grad_value, grad_bias]
