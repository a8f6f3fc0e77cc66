"""TRL's settings. docs/trl.md says what becomes of each."""

import math
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch
from transformers import TrainingArguments


@dataclass
class GRPOConfig(TrainingArguments):
    _VALID_DICT_FIELDS = [
        *TrainingArguments._VALID_DICT_FIELDS,
        *("model_init_kwargs", "generation_kwargs", "chat_template_kwargs", "transformers_continuous_batching_config"),
    ]

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = None
    remove_unused_columns: bool | None = False

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False

    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int | None = 512
    shuffle_dataset: bool | None = True
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    repetition_penalty: float = 1.0
    max_tool_calling_iterations: int | None = None

    ds3_gather_for_generation: bool = True
    pad_to_multiple_of: int | str | None = "auto"
    cache_implementation: str | None = None
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    use_transformers_paged: bool = False

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    beta: float = 0.0
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    mask_truncated_completions: bool = False
    use_bias_correction_kl: bool = True
    off_policy_mask_threshold: float | None = None
    top_entropy_quantile: float = 1.0
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    # TRL no longer has these, but the best-known scripts still set them.
    max_prompt_length: int | None = None
    warmup_ratio: float | None = None
    logging_dir: str | None = None
    overwrite_output_dir: bool = False

    def __post_init__(self) -> None:
        self._given = {field.name for field in fields(self) if getattr(self, field.name) != _default(field)}
        self._given -= {"debug", "include_num_input_tokens_seen"}  # HfArgumentParser has other defaults for them.
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        self.use_cpu: bool = self.use_cpu or not torch.cuda.is_available()  # Or transformers would refuse bf16.
        self.output_dir: str = self.output_dir and str(self.output_dir)
        super().__post_init__()

        batch, accumulation = self.per_device_train_batch_size * self.world_size, self.gradient_accumulation_steps
        if self.generation_batch_size is not None:
            steps, spare = divmod(self.generation_batch_size, batch)
            if spare or self.steps_per_generation not in (None, steps):
                raise ValueError(f"generation_batch_size must be steps_per_generation times the batch of {batch}")
            self.steps_per_generation = steps
        # TRL refuses an update that would hold part of a group. We sample for several updates instead.
        self._is_stretched = self.steps_per_generation is None and bool(batch * accumulation % self.num_generations)
        if self.steps_per_generation is None:  # As many updates as it takes to use up whole groups
            self.steps_per_generation = math.lcm(batch * accumulation, self.num_generations) // batch
        self.generation_batch_size = batch * self.steps_per_generation
        self._settled = {field.name: getattr(self, field.name) for field in fields(self)}

    def changed(self) -> set[str]:
        """The settings that the script has moved from their defaults."""
        return self._given | {name for name, value in self._settled.items() if getattr(self, name) != value}


def _default(field: Any) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
