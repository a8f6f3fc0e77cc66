"""Tensors in, tensors out: each fast path beside its plain PyTorch twin, whose name starts with `plain_`.

Shapes are trailing comments, here and in `grpo`:

    P  prompts                  B  rows (one completion each)     T  tokens in a row
    G  completions a prompt     N  tokens, flattened              S  tokens in the cache
    D  hidden size              V  vocabulary size
"""
