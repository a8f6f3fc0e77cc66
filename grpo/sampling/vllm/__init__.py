"""vLLM in the place of our decoder. It always runs in a process of its own, and is never imported."""
