"""Where a group's completions come from. Each way is a `grpo.interfaces.Sampler`."""
