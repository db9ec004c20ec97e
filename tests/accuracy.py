"""The accuracy bound: how far a path's logits may be from a float32 pass over the same file."""

import numpy as np
import peer

import workbench as wb

TEXT = '''The lighthouse at the end of the breakwater had been automatic for thirty years, but the harbour master still
walked out to it every evening. He said that he went to check the lamp. In truth he liked the quiet, and the way the
town looked from there, small and orderly, with the fishing boats tied up in rows and smoke rising from the bakery.
On clear nights he could count the ships waiting for the tide.

def merge(left, right):
    """Merge two sorted lists into one sorted list."""
    result = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] <= right[j]:
            result.append(left[i])
            i += 1
        else:
            result.append(right[j])
            j += 1
    return result + left[i:] + right[j:]

Water boils at 100 degrees Celsius at sea level, and at about 71 degrees on the summit of Mount Everest, because the
pressure of the air is lower there. That is why cooking takes longer in the mountains.
'''


def smollm(file_type, folder):
    """The real SmolLM2-135M in a given type: converted by us where we can, otherwise quantized by llama.cpp."""
    if file_type in ("F16", "Q8_0", "Q4_0"):
        return wb.load(f"HuggingFaceTB/SmolLM2-135M-Instruct:{file_type}")
    return wb.load(peer.quantize(smollm("F16", folder).path, folder / f"{file_type}.gguf", file_type))


def mean_kl(exact, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(axis=-1, keepdims=True)
        return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))

    p, q = log_softmax(exact), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(axis=-1).mean()


def bound(exact, llama_cpp_logits):
    return max(1.25 * mean_kl(exact, llama_cpp_logits), 5e-4)
