"""Pushing output_dir's model to the Hugging Face Hub."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData
from transformers import TrainerCallback

from grpo.as_trl.config import GRPOConfig
from grpo.as_trl.settings import EARLIER, RUN

# They hold prompts, replies, the optimiser and other runs' files.
PRIVATE = [f"{RUN}/*", f"{RUN}-*", f"{RUN}.*", f"{EARLIER}-*", "checkpoint-*", "_*"]


class Hub:
    def __init__(self, args: GRPOConfig, token: str | None = None) -> None:
        """Makes the repository, so that a wrong token or name fails before training and not after."""
        self._args, self._api = args, HfApi(os.environ.get("HF_ENDPOINT"), token or args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        self.repository: str = self._api.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id

    def push(self, folder: Path, message: str, revision: str | None = None) -> Any:
        where = {"repo_id": self.repository, "revision": revision or self._args.hub_revision}
        return self._api.upload_folder(folder_path=folder, commit_message=message, ignore_patterns=PRIVATE, **where)


class Pusher(TrainerCallback):
    """Pushes the model at each checkpoint."""

    def __init__(self, hub: Hub, save: Callable[[Path], None]) -> None:
        self._hub, self._save = hub, save

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._save(Path(args.output_dir))
        try:
            self._hub.push(Path(args.output_dir), f"Training in progress, step {state.global_step}")
        except Exception as error:  # Whatever the network does, it should cost no training.
            print(f"Warning: step {state.global_step} was not pushed: {error}", file=sys.stderr)


def write_card(folder: Path, base: str, name: str, dataset: Any, tags: Any) -> None:
    tags = ["typed-grpo", "grpo", *([tags] if isinstance(tags, str) else tags or ())]
    is_public = bool(base) and not os.path.isdir(base)
    data = ModelCardData(
        base_model=base if is_public else None, datasets=dataset, tags=tags, library_name="transformers"
    )
    text = f"This is {f'`{base}`' if is_public else 'a model'} after training by GRPO, with typed-grpo."
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n# {name}\n\n{text}\n").save(folder / "README.md")
