"""The oracle: a Fusion evaluated op by op with torch, on whole tensors. It is never a fallback."""
