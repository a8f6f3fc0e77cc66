"""The attributes of TRL's trainer. Our parts are built once, so a change to one is refused and never passed over."""

from collections.abc import Callable
from typing import Any

import transformers

# TRL's trainer copies these from its args.
FROM_ARGS = """beta entropy_coef importance_sampling_level log_completions log_multimodal log_unique_prompts loss_type
    mask_truncated_completions max_completion_length min_p multi_objective_aggregation num_completions_to_print
    num_generations num_iterations off_policy_mask_threshold repetition_penalty scale_rewards shuffle_dataset
    temperature top_entropy_quantile top_k top_p use_adaptive_entropy use_transformers_continuous_batching
    vllm_gpu_memory_utilization vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_mode vllm_tensor_parallel_size""".split()
_OTHERS = """accelerator args aux_loss_enabled callback_handler chat_template chat_template_kwargs commit_scheduler
    compute_loss_func compute_metrics continuous_batching_config data_collator environment_factories eos_token_ids
    epsilon_high epsilon_low eval_dataset evaluate generation_config generation_kwargs hub_model_id log lr_scheduler
    max_tool_calling_iterations model_wrapped neftune_noise_alpha num_generations_eval optimizer
    optimizer_cls_and_kwargs pad_to_multiple_of processing_class ref_model reward_func_names reward_funcs
    reward_processing_classes reward_weights rollout_func router_aux_loss_coef state tools train_dataset use_vllm
    vllm_generation""".split()
FIXED = {*FROM_ARGS, *_OTHERS}

# The steps of TRL's trainer, beside those of transformers'
TRLS_STEPS = """_calculate_rewards _compute_loss _generate _generate_and_score_completions _generate_single_turn
    _get_per_token_logps_and_entropies _get_tool_suffix_ids _log_completion_extra _log_metric _tokenize_prompts
    _tool_call_loop get_gamma_weights get_high_entropy_mask get_off_policy_mask""".split()


def is_step_of_trl(name: str) -> bool:
    return name in TRLS_STEPS or hasattr(transformers.Trainer, name)


class EachStep(transformers.TrainerCallback):
    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._check()

    on_step_end = on_step_begin
