"""What draws the tokens. This is our own decoder, and `vllm/` has the other back end."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.model.batching import SAMPLING_HEADROOM, pack
from grpo.model.policy import Policy
from grpo_kernels.decode import Draw, Sampling

Noise = Sequence[Tensor]  # For each prompt, [G, T]: a uniform number for each token of each of its completions
# Takes a completion as soon as it has ended, after the number of its prompt and of its row in the noise.
OnDraw = Callable[[int, int, Draw], None]


class Backend:
    is_colocated = False  # Whether it is a server that the trainer starts on its own card

    def check(self, processes: int) -> None:
        """Raises SetupError if it cannot serve so many."""

    def check_server(self, policy: Policy) -> None:
        """Raises if a server could not sample for this policy. Every process must make the call."""

    def sync(self, policy: Policy) -> None:
        """Makes ready to sample from the policy as it is now. Every process must make the call."""

    def rest(self, policy: Policy) -> None:
        """Sampling is over for now."""

    def draw(
        self, policy: Policy, prompts: Sequence[list[int]], noise: Noise, sampling: Sampling, on_draw: OnDraw
    ) -> None:
        def shape(number: int) -> tuple[int, int, int]:
            # A prompt's passing activations take about three times its cache. Some models copy that cache to each row.
            (rows, length), prompt = noise[number].shape, len(prompts[number])
            return 4 * prompt, rows, length + (0 if policy.paths.shared_keys else prompt)

        def on_end(rows: list[tuple[int, int]], place: int, draw: Draw) -> None:
            number, row = rows[place]
            length = noise[number].shape[1]  # The batch's longest may be longer.
            on_draw(number, row, Draw(draw.ids[:length], draw.logprobs[:length]))

        for packed in pack(range(len(prompts)), shape, policy.token_budget * SAMPLING_HEADROOM):
            rows = rows_of(packed, noise)
            padded = pad_sequence([noise[number][row] for number, row in rows], batch_first=True)  # [B, T]
            policy.sample([prompts[number] for number, _ in rows], padded, sampling, partial(on_end, rows))


def rows_of(prompts: Iterable[int], noise: Noise) -> list[tuple[int, int]]:
    return [(number, row) for number in prompts for row in range(len(noise[number]))]
