"""Every setting of the trainer. One that has TRL's name means what it means there."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic.dataclasses import dataclass

from grpo.errors import SetupError


def _also(aliases: Mapping[Any, Any]) -> BeforeValidator:
    """Takes other spellings of a value, such as TRL's."""
    return BeforeValidator(lambda value: aliases.get(value, value) if isinstance(value, str | bool) else value)


def _trackers(value: Any) -> Any:
    if value in (None, "none", ["none"]):
        return ()
    return (value,) if isinstance(value, str) else value


NameOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
PositiveAmount = Annotated[float, Field(gt=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Scaling = Annotated[Literal["group", "batch", "mean", "shared", "none"], _also({True: "group", False: "none"})]
Optimizer = Annotated[
    Literal["adamw", "sgd", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"],
    _also({"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_bnb_8bit": "adamw_8bit"}),
]
Modules = Annotated[tuple[str, ...] | None, _also({"all-linear": None})]
Correction = Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"]
Schedule = Literal[
    "linear",
    "cosine",
    "constant",
    "constant_with_warmup",
    "polynomial",
    "inverse_sqrt",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
]

_BATCH_SIZES = ("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size")
INSTEAD = dict.fromkeys(_BATCH_SIZES, "set prompts_per_step, and token_budget to limit memory") | {
    "gradient_checkpointing": "set activation_checkpointing",
    "logging_steps": "every step is logged",
    "max_prompt_length": "a prompt is never cut",
    "warmup_ratio": "set warmup_steps",
}


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Config:
    """See docs/settings.md for what each setting does."""

    model: NameOrPath  # A Hugging Face name, or the folder of a model or adapter
    output_dir: NameOrPath = "runs/grpo"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    trust_remote_code: bool = False

    # Prompts
    max_steps: int = -1  # Updates; -1 leaves it to num_train_epochs
    num_train_epochs: PositiveAmount = 3.0
    prompts_per_step: PositiveCount = 4  # Over all processes
    updates_per_generation: PositiveAmount = 1  # Among which those prompts' completions are split; or 1/2, 1/3...
    shuffle_dataset: bool = True
    chat_template_kwargs: dict[str, JsonValue] = field(default_factory=dict)

    # Sampling
    num_generations: Annotated[int, Field(ge=2)] = 8
    max_completion_length: PositiveCount = 512
    temperature: PositiveAmount = 1.0
    top_k: Count = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    max_redraws: Count = 0  # Rounds of replacing flat groups with fresh prompts
    steps_ahead: Annotated[int, Field(ge=0, le=64)] = 0  # How many are sampled early, to be scored meanwhile

    # Tools
    max_tool_calling_iterations: PositiveCount | None = None  # Turns that may call; by default, as tokens allow
    tool_timeout: PositiveAmount = 60.0  # Seconds for all of one episode's calls
    parallel_tools: bool = True  # Whether plain functions run on threads

    # Rewards
    reward_weights: tuple[float, ...] | None = None
    scale_rewards: Scaling = "group"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    reward_timeout: PositiveAmount | None = None  # Seconds for one call of one function
    reward_patience: Amount = 600.0  # Seconds to wait for a step that nothing can score

    # Loss
    objective: Literal["grpo", "exact", "crpg", "crraft", "codpo", "dpo", "sft"] = "grpo"
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"] = "dapo"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    epsilon: Amount = 0.2
    epsilon_high: Amount | None = None  # Becomes epsilon, or 5 for cispo
    beta: Amount = 0.0  # For dpo and codpo, 0 becomes 0.1
    use_bias_correction_kl: bool = True
    entropy_coef: float = 0.0
    mask_truncated_completions: bool = False
    num_iterations: PositiveCount = 1
    kl_max: PositiveAmount | None = None  # Nats in one reply, for crpg and crraft
    codpo_nll_weight: Amount = 1.0

    # Optimiser
    optim: Optimizer = "adamw"
    learning_rate: Amount = 1e-6
    lr_scheduler_type: Schedule = "linear"
    lr_scheduler_kwargs: dict[str, JsonValue] = field(default_factory=dict)
    warmup_steps: Count | Decay = 0  # Below 1, a share of all steps
    adam_beta1: Decay = 0.9
    adam_beta2: Decay = 0.999
    adam_epsilon: PositiveAmount = 1e-8
    weight_decay: Amount = 0.0
    max_grad_norm: Amount = 1.0  # 0 is off
    freeze_embeddings: bool = False  # And the output head

    # Against collapse. `grpo train` turns both on.
    trust_region: Decay = 0.0  # How far one update may move the probabilities of sampled tokens; 0 is off
    stop_on_collapse: bool = False

    # Supervised warm-up, when the trainer is given an sft_dataset
    sft_steps: Count = 8
    sft_learning_rate: Amount = 5e-5

    # Adapters
    lora_r: Count = 0  # 0 trains every weight
    lora_alpha: PositiveAmount | None = None  # Becomes twice lora_r
    lora_target_modules: Modules = None  # By default every linear layer but the output head
    load_in_4bit: bool = False

    # Memory and precision
    bf16: bool = True  # On a GPU
    cpu_bf16: bool = False  # On a CPU that has the instructions
    attn_implementation: str = "auto"  # Or one of transformers' names
    token_budget: PositiveCount | None = None  # Tokens in one forward and backward pass; by default, by the device
    activation_checkpointing: bool = False
    sharding: Literal["none", "optimizer", "full"] = "none"  # What is split among the processes

    # vLLM
    use_vllm: bool = False
    vllm_mode: Literal["colocate", "server"] = "colocate"  # Whether the trainer starts the server, on its own card
    vllm_server_base_url: str | None = None  # In place of the host and port
    vllm_server_host: str = "127.0.0.1"
    vllm_server_port: Annotated[int, Field(ge=1, le=65535)] = 8000
    vllm_server_timeout: Amount = 240.0  # Seconds to wait for a server that is down
    vllm_gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.3
    vllm_max_model_length: PositiveCount | None = None
    vllm_enable_sleep_mode: bool = False
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: Correction = "sequence_mask"
    vllm_importance_sampling_clip_max: PositiveAmount | None = 3.0
    vllm_importance_sampling_clip_min: Amount | None = None

    # Records
    allow_code_change: bool = False  # Whether to resume though a reward, gate, tool or hook has been edited
    eval_steps: PositiveCount | None = None  # With an eval_dataset; by default, only after the last step
    save_steps: PositiveCount = 50
    save_total_limit: PositiveCount = 2
    log_completions: bool = True
    report_to: Annotated[tuple[str, ...], BeforeValidator(_trackers)] = ()
    ddp_timeout: PositiveAmount = 1800.0  # Seconds to wait for another process

    @model_validator(mode="before")
    @classmethod
    def _explain_trls_settings(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else getattr(given, "kwargs", None) or ():
            if name in INSTEAD:
                raise ValueError(f"there is no {name}: {INSTEAD[name]}")
        return given

    @model_validator(mode="after")
    def _check_max_steps(self) -> "Config":
        if self.max_steps < 1 and self.max_steps != -1:
            raise ValueError("max_steps must be at least 1, or -1 to train for num_train_epochs")
        ratio = max(self.updates_per_generation, 1 / self.updates_per_generation)
        if not math.isclose(ratio, round(ratio)):
            raise ValueError("updates_per_generation must be a whole number, or 1 over a whole number")
        return self

    @property
    def parts(self) -> int:
        """How many updates it takes to go once through a round of sampling."""
        return math.ceil(self.updates_per_generation)

    @property
    def updates_per_round(self) -> int:
        return self.parts * self.num_iterations

    @property
    def rounds_ahead(self) -> int:
        """`steps_ahead`, unless the objective has no ratio by which to allow for older weights."""
        return self.steps_ahead if self.objective in USED_BY["steps_ahead"] else 0

    @property
    def normalizes_each_reward(self) -> bool:
        return self.multi_objective_aggregation == "normalize_then_sum" and self.objective == "grpo"

    @property
    def advantage_scale(self) -> str:
        """`scale_rewards`, unless each reward is normalised. Their sum is then scaled over the batch, as in TRL."""
        return "batch" if self.normalizes_each_reward else self.scale_rewards

    @property
    def scales_by_mean(self) -> bool:
        return self.scale_rewards in ("mean", "shared")

    @property
    def clip_high(self) -> float:
        """`epsilon_high`, or what it defaults to."""
        if self.epsilon_high is not None:
            return self.epsilon_high
        return 5.0 if self.loss_type == "cispo" else self.epsilon

    @property
    def vllm_url(self) -> str:
        url = self.vllm_server_base_url or f"http://{self.vllm_server_host}:{self.vllm_server_port}"
        return url.rstrip("/").removesuffix("/v1")

    @property
    def corrects_sampler(self) -> bool:
        return self.use_vllm and self.vllm_importance_sampling_correction and self.objective == "grpo"

    @property
    def filters_tokens(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


def check_task(name: str, settings: Iterable[str]) -> None:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name):
        raise SetupError(f"{name!r} cannot name a task: use up to 40 letters, digits, - and _")
    for shared in sorted(set(settings) - PER_TASK):
        close = difflib.get_close_matches(shared, PER_TASK, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It can set {', '.join(sorted(PER_TASK))}."
        raise SetupError(f"the task {name} cannot set {shared}. {hint}")


def check_objectives(configs: Sequence[Config]) -> None:
    """Refuses a setting that none of a run's tasks would use, or that one could not honour."""
    defaults = Config(model="")
    for setting, objectives in USED_BY.items():
        given = [config for config in configs if getattr(config, setting) != getattr(defaults, setting)]
        if given and not any(config.objective in objectives for config in given):
            raise SetupError(f"{setting} does nothing unless the objective is {' or '.join(objectives)}")
    for config in configs:
        _check_vllm(config)
        if config.rounds_ahead and (obstacle := obstacle_to_steps_ahead(config)):
            raise SetupError(f"steps_ahead cannot go with {obstacle}. Set it to 0.")
        updates, completions = config.updates_per_generation, config.prompts_per_step * config.num_generations
        if updates != 1 and (config.objective != "grpo" or len(configs) > 1):
            raise SetupError("updates_per_generation is for a run of one task, with the objective grpo")
        if completions % config.parts or config.prompts_per_step % max(1, round(1 / updates)):
            raise SetupError(f"updates_per_generation is {updates:g}, which cannot divide a step's groups evenly")
        if config.normalizes_each_reward and config.scales_by_mean:
            clash = f'scale_rewards="{config.scale_rewards}"'
            raise SetupError(f"normalize_then_sum sets the scale itself, so it cannot go with {clash}")
        repeats = config.num_iterations > 1 and config.objective != "exact"
        if config.objective != "grpo" and (repeats or config.mask_truncated_completions):
            raise SetupError(f"num_iterations and mask_truncated_completions are for grpo, not {config.objective}")


def obstacle_to_steps_ahead(config: Config) -> str | None:
    if config.max_redraws and config.objective == "grpo":
        return "max_redraws, as a redraw must wait for its scores"
    if config.use_vllm and config.filters_tokens:
        return "top_k, top_p or min_p under vLLM, whose probabilities are then over the tokens that are left"
    return None


def _check_vllm(config: Config) -> None:
    if "@" in config.vllm_url:
        raise SetupError("the vLLM server's address must hold no password, as it is stored with the run")
    if not config.use_vllm:
        return
    if not config.vllm_url.startswith(("http://", "https://")):
        raise SetupError("vllm_server_base_url must begin with http:// or https://")
    if "/" in config.vllm_server_host:
        raise SetupError("vllm_server_host is only a name: give a whole address as vllm_server_base_url")
    if config.vllm_mode == "colocate" and config.vllm_url != Config(model="").vllm_url:
        raise SetupError('the address of a vLLM server does nothing unless vllm_mode is "server"')
    if (config.vllm_importance_sampling_clip_min or 0) >= (config.vllm_importance_sampling_clip_max or math.inf):
        raise SetupError("vllm_importance_sampling_clip_min must be below vllm_importance_sampling_clip_max")
    if config.corrects_sampler and config.filters_tokens:
        cause = "vLLM's probabilities are then over the tokens that are left, and the correction would be biased"
        raise SetupError(f"top_k, top_p and min_p need vllm_importance_sampling_correction=false: {cause}")


# Settings that only some objectives read
USED_BY: dict[str, tuple[str, ...]] = {
    "kl_max": ("crpg", "crraft"),
    "beta": ("grpo", "exact", "dpo", "codpo"),
    "codpo_nll_weight": ("codpo",),
    "multi_objective_aggregation": ("grpo",),
}
USED_BY |= dict.fromkeys(("loss_type", "importance_sampling_level", "entropy_coef"), ("grpo",))
USED_BY |= dict.fromkeys(("epsilon", "epsilon_high", "steps_ahead"), ("grpo", "exact"))

PER_TASK = {"objective", "loss_type", "beta", "kl_max", "codpo_nll_weight", "reward_weights", "scale_rewards"}
PER_TASK |= {"prompts_per_step", "max_redraws", "num_generations", "temperature"}
PER_TASK |= {"max_completion_length", "max_tool_calling_iterations", "entropy_coef", "multi_objective_aggregation"}

# Settings that leave the trained weights as they are, up to rounding, so that a run may resume with them changed.
INCIDENTAL = {"activation_checkpointing", "attn_implementation", "token_budget", "trust_remote_code"}
INCIDENTAL |= {"output_dir", "log_completions", "report_to", "save_steps", "save_total_limit"}
INCIDENTAL |= {"ddp_timeout", "reward_timeout", "reward_patience", "tool_timeout", "allow_code_change"}
INCIDENTAL |= {"eval_steps", "parallel_tools", "sharding", "stop_on_collapse"}
INCIDENTAL |= {"vllm_mode", "vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"}
INCIDENTAL |= {"vllm_gpu_memory_utilization", "vllm_max_model_length", "vllm_enable_sleep_mode"}
