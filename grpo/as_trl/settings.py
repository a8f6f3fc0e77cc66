"""What becomes of each of `GRPOConfig`'s settings: it is honoured, harmless or refused."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grpo.as_trl.config import GRPOConfig
from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.optimizer import check_optimizer
from grpo.sampling.vllm import sampler
from grpo.sampling.vllm.sync import adapter_obstacle

RUN = "run"  # Our records are in this folder of output_dir, which leaves the rest of it to the script.
EARLIER = "earlier"  # Files that were in the way go to numbered folders of this name.
NEVER = 10**9

_SAME = """adam_beta1 adam_beta2 adam_epsilon beta ddp_timeout entropy_coef epsilon epsilon_high
    importance_sampling_level learning_rate log_completions loss_type lr_scheduler_type mask_truncated_completions
    max_completion_length max_grad_norm max_steps max_tool_calling_iterations num_generations num_iterations
    num_train_epochs optim reward_weights scale_rewards seed temperature top_p trust_remote_code
    use_bias_correction_kl weight_decay vllm_enable_sleep_mode vllm_gpu_memory_utilization
    vllm_importance_sampling_clip_min vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_max_model_length vllm_mode vllm_server_timeout multi_objective_aggregation""".split()
_TRANSLATED = """activation_checkpointing bf16 chat_template_kwargs generation_batch_size gradient_accumulation_steps
    gradient_checkpointing lr_scheduler_kwargs min_p output_dir per_device_train_batch_size
    shuffle_dataset steps_per_generation top_k use_cpu warmup_ratio warmup_steps use_vllm vllm_importance_sampling_cap
    vllm_importance_sampling_clip_max vllm_server_base_url vllm_server_host vllm_server_port""".split()
# Read by GRPOTrainer, and by transformers' own callbacks
_READ_AT_FIRST = """disable_dropout hub_model_id hub_private_repo hub_strategy hub_token logging_dir max_prompt_length
    num_generations_eval push_to_hub save_strategy tf32""".split()
_READ_AS_IN_TRL = """do_eval do_predict do_train eval_delay eval_on_start eval_steps eval_strategy greater_is_better
    hub_revision logging_first_step logging_steps logging_strategy metric_for_best_model model_init_kwargs project
    report_to restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_steps save_total_limit
    trackio_bucket_id trackio_space_id trackio_static_space_id""".split()
HONOURED = {*_SAME, *_TRANSLATED, *_READ_AT_FIRST, *_READ_AS_IN_TRL}

# They tune TRL's own machinery, ask for what is always done here, or only matter beside a setting that is refused.
_HARMLESS = """activation_checkpointing_kwargs average_tokens_across_devices batch_eval_metrics bf16_full_eval
    cache_implementation data_seed debug disable_tqdm ds3_gather_for_generation enable_jit_checkpoint
    entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target eval_accumulation_steps eval_do_concat_batches
    eval_use_gather_object fp16 fp16_full_eval fsdp_config gradient_checkpointing_kwargs hub_always_push
    include_for_metrics include_num_input_tokens_seen label_names label_smoothing_factor length_column_name
    liger_kernel_config local_rank log_level log_level_replica log_multimodal log_on_each_node log_unique_prompts
    logging_nan_inf_filter num_completions_to_print overwrite_output_dir pad_to_multiple_of per_device_eval_batch_size
    prediction_loss_only ref_model_mixup_alpha ref_model_sync_steps skip_memory_metrics
    transformers_continuous_batching_config use_cache use_liger_kernel use_transformers_continuous_batching
    use_transformers_paged""".split()
_HARMLESS_FAMILIES = "dataloader_", "ddp_", "torch_", "vllm_", "sapo_", "vespo_"
_NOT_AS_ITS_FAMILY = {"vllm_structured_outputs_regex"}

_INSTEAD = {
    "auto_find_batch_size": "memory does not depend on the batch size here",
    "deepspeed": "set sharding in a grpo.Config, as docs/scaling.md shows",
    "fsdp": "set sharding in a grpo.Config, as docs/scaling.md shows",
    "loss_type": "give the loss as loss_func, as examples/sapo.py does",
    "save_strategy": "save at each evaluation, by steps or epochs",
    "delta": "give the loss as loss_func",
    "top_entropy_quantile": "give the loss as loss_func",
    "off_policy_mask_threshold": "give the loss as loss_func",
    "hub_strategy": "checkpoints are never pushed: choose every_save or end",
    "remove_unused_columns": "rewards get every column, so remove those from the dataset",
    "save_only_model": "a checkpoint always has the optimiser: limit their number with save_total_limit",
    "repetition_penalty": "it would make samples off-policy",
}


def fate(name: str) -> str:
    """A setting that is newer than this list is refused."""
    is_harmless = name in _HARMLESS or (name.startswith(_HARMLESS_FAMILIES) and name not in _NOT_AS_ITS_FAMILY)
    return "honoured" if name in HONOURED else "harmless" if is_harmless else "refused"


def changed(args: GRPOConfig, to_be: str) -> list[str]:
    """A script's own subclass may have more settings, which are its own business."""
    ours = {field.name for field in fields(GRPOConfig)}
    return sorted(name for name in args.changed() & ours if fate(name) == to_be)


def built_in(args: GRPOConfig) -> dict[str, Any]:
    """The settings that a trainer is built from, and that cannot change afterwards."""
    names = {field.name for field in fields(GRPOConfig) if fate(field.name) != "harmless"} - {*_READ_AS_IN_TRL}
    return {f"args.{name}": deepcopy(getattr(args, name)) for name in names}


def translate(args: GRPOConfig, model: str, without_vllm: bool = False) -> tuple[Config | None, list[str]]:
    """The Config, if there can be one, and all that is refused."""
    values = {name: _plain(getattr(args, name)) for name in changed(args, "refused")}
    refused = {name: value for name, value in values.items() if not _is_off(name, value)}
    refused |= {"save_strategy": "best"} if args.save_strategy == "best" else {}
    if args.push_to_hub and "checkpoint" in _plain(args.hub_strategy):
        refused["hub_strategy"] = _plain(args.hub_strategy)
    refusals = [*(_with_advice(name, f"{name}={value!r}") for name, value in refused.items()), *_batch_faults(args)]
    settings = {name: _plain(getattr(args, name)) for name in _SAME} | _translated(args) | _for_vllm(args)
    settings["use_vllm"] = args.use_vllm and not without_vllm
    try:
        config = Config(model=model, **settings)
        check_optimizer(config)
        return config, refusals
    except SetupError as error:
        return None, [*refusals, str(error)]
    except ValidationError as error:
        for fault in error.errors():
            name = str(fault["loc"][0]) if fault["loc"] else ""
            refusals.append(_with_advice(name, f"{name}={fault['input']!r}: {fault['msg']}" if name else fault["msg"]))
        return None, refusals


def _translated(args: GRPOConfig) -> dict[str, Any]:
    steps, accumulation = args.steps_per_generation or 1, args.gradient_accumulation_steps
    prompts, iterations = max(1, (args.generation_batch_size or 0) // args.num_generations), args.num_iterations
    # TRL goes through a generation's micro-batches num_iterations times, and steps after each `accumulation` of them.
    if steps % accumulation == 0:  # Each pass takes one update or several.
        shape = prompts, steps // accumulation, iterations
    elif accumulation % (steps * iterations) == 0:  # An update spans whole generations, whose passes are then alike.
        joined = accumulation // (steps * iterations)
        shape = prompts * joined, 1 / joined, 1
    else:  # An update spans several passes, which are alike and count as one.
        shape = prompts, 1, max(1, steps * iterations // accumulation)
    return dict(zip(("prompts_per_step", "updates_per_generation", "num_iterations"), shape, strict=True)) | {
        "output_dir": str(Path(args.output_dir, RUN)),
        "warmup_steps": args.warmup_steps or args.warmup_ratio or 0,
        "lr_scheduler_kwargs": args.lr_scheduler_kwargs or {},
        "chat_template_kwargs": args.chat_template_kwargs or {},
        "shuffle_dataset": bool(args.shuffle_dataset),
        "top_k": max(0, args.top_k or 0),
        "min_p": args.min_p or 0.0,
        "bf16": bool(args.bf16 or args.fp16),
        "activation_checkpointing": bool(args.activation_checkpointing),
        "save_steps": NEVER,  # transformers' DefaultFlowCallback asks for each checkpoint.
        "save_total_limit": NEVER,  # `folder.Checkpoints` deletes them, as it knows which is the best.
        "parallel_tools": False,
        "tool_timeout": NEVER,
    }


def why_not_vllm(args: GRPOConfig, peft_config: Any, has_rollout_func: bool) -> str | None:
    """Why the script runs without vLLM. Our own decoder draws from the same distribution."""
    if has_rollout_func:  # It may ask the server itself, and would never learn that the weights there are stale.
        return "a rollout_func cannot reach a colocated vLLM" if args.vllm_mode == "colocate" else None
    if peft_config and (cause := adapter_obstacle(peft_config)):
        return cause
    if args.vllm_importance_sampling_correction and ((args.top_k or 0) > 0 or args.top_p < 1 or args.min_p):
        return "with top_k, top_p or min_p, vLLM needs vllm_importance_sampling_correction=False"
    return sampler.obstacle(args.world_size) if args.vllm_mode == "colocate" else None


def _for_vllm(args: GRPOConfig) -> dict[str, Any]:
    cap = args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max
    host = args.vllm_server_host.replace("0.0.0.0", "127.0.0.1")
    url = args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}"
    address = {"vllm_server_base_url": url} if args.vllm_mode == "server" else {}
    return address | {"vllm_importance_sampling_clip_max": cap}


def _batch_faults(args: GRPOConfig) -> Iterator[str]:
    steps, accumulation = args.steps_per_generation or 1, args.gradient_accumulation_steps
    size = args.generation_batch_size
    if (size or 0) % args.num_generations:
        yield f"generation_batch_size={size} must be a multiple of num_generations={args.num_generations}"
    batch = args.per_device_train_batch_size * args.world_size
    if size != batch * steps or accumulation != args._settled["gradient_accumulation_steps"]:
        yield "a batch size that was set after the GRPOConfig was made (give it to the constructor)"
    each_round = steps * args.num_iterations
    if steps % accumulation and (accumulation % steps or (each_round % accumulation and accumulation % each_round)):
        yield f"steps_per_generation={steps} and gradient_accumulation_steps={accumulation}: one must divide the other"


def _is_off(name: str, value: Any) -> bool:
    return value == 0 if name == "router_aux_loss_coef" else value is None or value is False or value in ("", [], {})


def _with_advice(name: str, fault: str) -> str:
    return f"{fault} ({_INSTEAD[name]})" if name in _INSTEAD else fault


def _plain(value: Any) -> Any:
    return getattr(value, "value", value)  # transformers turns some strings into enums.
