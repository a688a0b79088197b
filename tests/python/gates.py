"""How close Plancha must come to transformers in float32. No test sets a tolerance of its own."""

import numpy as np

FLOAT32_ERROR = 1e-4
MEAN_KL = 1e-3
COSINE = 0.9999
NEAR_TIE = 1e-3


def _doubles(*arrays):
    """Lists, numpy arrays or torch tensors of one shape."""
    arrays = [
        np.asarray(array.detach().double().cpu() if hasattr(array, "detach") else array, np.float64)
        for array in arrays
    ]
    assert len({array.shape for array in arrays}) == 1, [array.shape for array in arrays]
    assert all(array.size for array in arrays)
    return arrays


def _log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def relative_error(ours, oracle):
    ours, oracle = _doubles(ours, oracle)
    return np.linalg.norm(ours - oracle) / np.linalg.norm(oracle)


def mean_kl(ours, oracle):
    """Of logits [..., vocabulary]."""
    ours, oracle = map(_log_softmax, _doubles(ours, oracle))
    return (np.exp(oracle) * (oracle - ours)).sum(-1).mean()


def assert_float32(ours, oracle):
    """dtype=float32: logits or hidden states."""
    error = relative_error(ours, oracle)
    assert error < FLOAT32_ERROR, f"relative error {error:.2e}"


def assert_same_distribution(ours, oracle):
    """dtype=auto on published models: logits."""
    divergence = mean_kl(ours, oracle)
    assert divergence < MEAN_KL, f"mean KL divergence {divergence:.2e}"


def assert_same_direction(ours, oracle):
    """dtype=auto on published models: embeddings [..., width]."""
    ours, oracle = _doubles(ours, oracle)
    cosine = (ours * oracle).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(oracle, axis=-1)
    assert cosine.min() > COSINE, f"cosine {cosine.min():.6f}"


def assert_like_bfloat16(ours, oracle, bfloat16, quantised=False):
    """dtype=auto on random models, against the error of transformers' own bfloat16 run.

    Beside quantised weights, activations may be 8-bit.
    """
    error, theirs = relative_error(ours, oracle), relative_error(bfloat16, oracle)
    assert error <= (4 if quantised else 2) * theirs, f"relative error {error:.2e}, bfloat16's {theirs:.2e}"


def assert_same_tokens(ours, oracle, scores):
    """New tokens of one sequence. They may part where the oracle's scores [steps, vocabulary] nearly tie."""
    for step, (our_token, their_token) in enumerate(zip(ours, oracle, strict=False)):
        if our_token != their_token:
            gap = abs(float(scores[step][their_token] - scores[step][our_token]))
            assert gap < NEAR_TIE, f"{list(ours)} parts from {list(oracle)} at {step}, by {gap:.2e}"
            return
    assert len(ours) == len(oracle), f"{list(ours)} and {list(oracle)} differ in length"
