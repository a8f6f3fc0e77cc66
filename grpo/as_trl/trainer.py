"""TRL's `GRPOTrainer`, as far as scripts use it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer_pt_utils
from transformers.integrations import TensorBoardCallback, get_reporting_integration_callbacks
from transformers.trainer_utils import TrainOutput

from grpo.api import Trainer
from grpo.as_trl import folder
from grpo.as_trl.config import GRPOConfig
from grpo.as_trl.settings import RUN, built_in, changed, translate, why_not_vllm
from grpo.errors import SetupError
from grpo.model import adapters, in_place
from grpo.model.reward_model import as_functions
from grpo.model.tokens import base_model_of, load_config, load_tokenizer
from grpo.run.callbacks import STATE_FILE, Callbacks

# The attributes of TRL's trainer. Our parts are built once, so a change to one is refused and never passed over.
# It copies these first ones from its args.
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


class GRPOTrainer(Trainer):
    metrics_format = staticmethod(trainer_pt_utils.metrics_format)
    # These read only `args` and `callback_handler`.
    add_callback = transformers.Trainer.add_callback
    remove_callback = transformers.Trainer.remove_callback
    is_local_process_zero = transformers.Trainer.is_local_process_zero
    is_world_process_zero = transformers.Trainer.is_world_process_zero

    _callbacks: Callbacks  # Here there always are some.

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        **ours: Any,
    ) -> None:
        """`ours` are more of `Trainer`'s keywords, such as `loss_func` and `gates`."""
        name = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        self.args = args = args or GRPOConfig(f"{name.rpartition('/')[2]}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise SetupError("args must be a GRPOConfig from grpo: change that import too")
        adapter = peft_config or adapters.adapter_of(model)
        self._why_not_vllm = args.use_vllm and why_not_vllm(args, adapter, bool(rollout_func))
        config, refusals = translate(args, name, bool(self._why_not_vllm))
        as_translated = built_in(args)  # A callback's on_init_end may change them.
        options = {"trust_remote_code": args.trust_remote_code} | dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
        options = {key: value for key, value in options.items() if key not in ("torch_dtype", "attn_implementation")}
        options |= {"quantization_config": quantization_config} if quantization_config else {}
        refusals += self._refusals(model, name, optimizers, eval_dataset, options, bool(peft_config))
        if refusals or not config:
            raise SetupError("typed-grpo cannot honour these:\n" + "\n".join(f"- {refusal}" for refusal in refusals))

        self._hub = folder.Hub(args) if args.push_to_hub and args.should_save else None
        if isinstance(model, str | Path):
            model = in_place.load(name, config, peft_config, **options)
            processing_class = processing_class or load_tokenizer(name, base_model_of(name) or name, **options)
        funcs = as_functions(
            reward_funcs or [], config.chat_template_kwargs, args.trust_remote_code, reward_processing_classes
        )
        self.train_dataset, self.eval_dataset, self.rollout_func = train_dataset, eval_dataset, rollout_func
        self._copy_settings()
        super().__init__(
            config,
            () if train_dataset is None else train_dataset,
            funcs,
            tools=tools or (),
            eval_dataset=eval_dataset,
            model=model,
            processing_class=processing_class,
            peft_config=peft_config,
            environment_factory=environment_factory,
            rollout_func=rollout_func,
            callbacks=callbacks or (),
            **ours,
        )
        task = self.active_tasks[0]
        self.reward_func_names = list(task.rewards.names)
        self.reward_funcs = [task.rewards.funcs[name] for name in task.rewards.names]
        self.reward_weights = torch.tensor(task.config.reward_weights or [1.0] * len(self.reward_funcs))
        self.tools, self.use_vllm, self.model_wrapped = list(tools or ()), config.use_vllm, self.model
        self._files = folder.Files(self._processes.say)
        self._built_from = self._changeable_in_place() | as_translated
        for note in self._notes():
            self._processes.say(f"Note: {note}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_fixed = name in FIXED or (is_step_of_trl(name) and not hasattr(GRPOTrainer, name))
        if is_fixed and "_built_from" in vars(self):
            present = vars(self).get(name)
            if not (value is present or (isinstance(value, int | float | str) and value == present)):
                raise AttributeError(f"{name} cannot be replaced, as the trainer has been built. Make another.")
        super().__setattr__(name, value)

    @property
    def control(self) -> Any:
        return self._callbacks.control

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Afresh, unless it is told to resume. An earlier run in output_dir is moved aside."""
        self._check_unchanged()
        self._check_best_can_be_saved()
        processes, output_dir = self._processes, Path(self.args.output_dir)
        if note := processes.on_main(lambda: folder.prepare(output_dir, resume_from_checkpoint, self._files)):
            processes.say(f"Note: {note}")
        self._claim(resumes_anything=True)
        self._first_step = self._run.state.global_step  # As in TRL, a resumed run reports on its own steps.
        self._optimizer.state.clear()
        self._callbacks.forget()
        summary = super().train()
        steps, seconds = self.state.global_step - self._first_step, summary["train_runtime"]
        metrics = {name: summary[name] for name in ("train_runtime", "train_loss")} | {"epoch": self.state.epoch}
        metrics["train_steps_per_second"] = steps / seconds
        metrics["train_samples_per_second"] = steps * self.config.prompts_per_step / self.config.parts / seconds
        return TrainOutput(self.state.global_step, summary["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        self._check_unchanged()
        return super().evaluate(eval_dataset, prefix=metric_key_prefix)

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        # A figure that could not be had is None in our logs, and NaN in TRL's. Only the second can be printed.
        printable = {name: math.nan if value is None else value for name, value in metrics.items()}
        trainer_pt_utils.log_metrics(self, split, printable)

    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        names = [f"{split}_results.json", *(["all_results.json"] if combined else [])]
        self._write(names, partial(trainer_pt_utils.save_metrics, self, split, metrics, combined))

    def save_state(self) -> None:
        self._write([STATE_FILE], partial(trainer_pt_utils.save_state, self))

    def save_model(self, output_dir: str | Path | None = None) -> None:
        self._save(Path(output_dir or self.args.output_dir))
        if self._hub:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **card: Any,
    ) -> Any:
        if not self._processes.is_main:
            return None
        self._save(Path(self.args.output_dir))
        self.create_model_card(**card)
        target = self._hub if self._hub and not token else folder.Hub(self.args, token)
        return target.push(Path(self.args.output_dir), commit_message, revision)

    def create_model_card(self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None) -> None:
        output_dir = Path(self.args.output_dir)
        name = model_name or output_dir.absolute().name
        self._write(["README.md"], partial(folder.write_card, output_dir, self.config.model, name, dataset_name, tags))

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        self._callbacks.record(logs)

    def _open(self) -> None:
        """Only `train` says whether to resume, so the folder is claimed there."""
        args = self.args
        trackers = [
            TensorBoardCallback() if tracker is TensorBoardCallback else tracker
            for tracker in get_reporting_integration_callbacks(args.report_to)
        ]
        for tracker in trackers:
            if isinstance(tracker, TensorBoardCallback) and args.logging_dir:
                tracker.logging_dir = args.logging_dir
        pushers = [folder.Pusher(self.push_to_hub)] if self._hub and args.hub_strategy != "end" else []
        checkpoints, guard = folder.Checkpoints(self._processes), EachStep(self._check_unchanged)
        self._listeners = [*trackers, checkpoints, *self._listeners, *pushers, guard]
        self._load(None, args)
        self.state, self.callback_handler = self._callbacks.state, self._callbacks.handler
        self._callbacks.log, self.optimizer = self.log, self._optimizer  # A subclass may have its own `log`.
        self._check_prompt_lengths()

    def _evaluation_on(self, rows: Any, task: str | None = None) -> Any:
        evaluation = self._plan.evaluation(rows, task, self.args.num_generations_eval)
        evaluation.is_also_greedy = False  # A reward that was written for TRL may count on whole groups.
        return evaluation

    def _save(self, output_dir: Path) -> None:
        if self._processes.is_main:
            is_source = Path(self.model.config.name_or_path).resolve() == output_dir.resolve()
            self._files.save_model(output_dir, self.policy.save, is_source and hasattr(self.model, "peft_config"))

    def _write(self, names: list[str], writer: Callable[[], None]) -> None:
        if self._processes.is_main:
            self._files.write(Path(self.args.output_dir), names, writer)

    def _copy_settings(self) -> None:
        args = self.args
        vars(self).update({name: getattr(args, name) for name in FROM_ARGS})
        self.epsilon_low = args.epsilon
        self.epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        self.num_generations_eval = args.num_generations_eval or args.num_generations
        self.chat_template_kwargs = args.chat_template_kwargs or {}

    def _changeable_in_place(self) -> dict[str, Any]:
        return built_in(self.args) | {
            "chat_template_kwargs": deepcopy(self.chat_template_kwargs),
            "reward_funcs": list(self.reward_funcs),
            "reward_func_names": list(self.reward_func_names),
            "reward_weights": self.reward_weights.tolist(),
            "tools": list(self.tools),
        }

    def _check_unchanged(self) -> None:
        if names := sorted(name for name, now in self._changeable_in_place().items() if now != self._built_from[name]):
            raise SetupError(f"{', '.join(names)} has changed since the trainer was made. Make another trainer.")

    def _check_best_can_be_saved(self) -> None:
        """A checkpoint waits until its generation is used up, and then has other weights than were evaluated."""
        args, state, max_steps = self.args, self.state, self.active_tasks[0].max_steps
        if args.metric_for_best_model and args.eval_strategy == args.save_strategy == "steps":
            state.compute_steps(args, max_steps)
            both, updates = math.lcm(int(state.eval_steps), int(state.save_steps)), self.config.updates_per_round
            if both % updates and both < max_steps:
                cause = f"a generation serves {updates} updates, and is saved after the last"
                raise SetupError(f"with metric_for_best_model, save_steps must be a multiple of {updates}: {cause}")

    def _refusals(
        self, model: Any, name: str, optimizers: Any, eval_dataset: Any, options: Mapping[str, Any], is_adapted: bool
    ) -> Iterator[str]:
        if any(part is not None for part in optimizers):
            yield "optimizers (set optim and lr_scheduler_type)"
        if self.args.eval_strategy != "no" and eval_dataset is None:
            yield "eval_strategy, with no eval_dataset"
        if self.args.dataloader_drop_last and eval_dataset is not None:
            yield "dataloader_drop_last, with an eval_dataset (every row is evaluated)"
        for method in sorted(set(dir(type(self))) - set(dir(GRPOTrainer))):
            if is_step_of_trl(method) or method in FIXED:
                yield f"your own {method}, which would never be called (give loss_func, advantage_func or rollout_func)"
        source = Path(name).resolve()
        output_dir = Path(self.args.output_dir).resolve()
        is_from_trl = source.parent == output_dir and source.match("checkpoint-[0-9]*")
        if is_from_trl or (is_adapted and source.is_relative_to(output_dir / RUN)):
            yield "a model from a checkpoint in this output_dir, which would be moved (choose another)"
        if not isinstance(model, str | Path) and options.get("quantization_config"):
            yield "quantization_config, with a model that is already loaded"
        config = model.config if hasattr(model, "config") else load_config(base_model_of(name) or name, **options)
        if self.args.router_aux_loss_coef is None and vars(config.get_text_config()).get("router_aux_loss_coef"):
            yield "the model's router_aux_loss_coef (set it to 0 in GRPOConfig to train without that loss)"

    def _notes(self) -> Iterator[str]:
        args, config = self.args, self.config
        if harmless := changed(args, "harmless"):
            yield f"these only tune TRL's own machinery, and do nothing here: {', '.join(harmless)}."
        if self._why_not_vllm:
            sampler = "rollout_func" if self.rollout_func else "our own decoder"
            yield f"{sampler} samples in vLLM's place: {self._why_not_vllm}."
        if args._is_stretched:
            size = (args.generation_batch_size or 0) // config.parts
            yield f"an update has {size} completions, so whole groups are split among {config.parts} updates."
        averages = args.loss_type == "bnpo" or args.entropy_coef
        if averages and (args.gradient_accumulation_steps * args.world_size > 1 or config.updates_per_generation != 1):
            yield "bnpo and the entropy bonus are means over a generation here, and over a micro-batch in TRL."
        dropouts = [module.p for module in self.model.modules() if isinstance(module, torch.nn.Dropout)]
        if any(dropouts) and not args.disable_dropout:
            yield "dropout is off, as with disable_dropout, so that the policy that is trained is the one that sampled."

    def _check_prompt_lengths(self) -> None:
        """TRL used to cut a longer prompt, which changes the task."""
        limit, task = self.args.max_prompt_length, self.active_tasks[0]
        for number, row in enumerate(getattr(task.prompts, "rows", ()) if limit else ()):
            if (length := len(task.decoder.encode(row["prompt"], f"train_dataset[{number}]"))) > (limit or 0):
                advice = "A prompt is never cut here: leave that setting out, or filter the rows."
                fault = f"train_dataset[{number}] has {length} tokens, and max_prompt_length is {limit}"
                raise SetupError(f"{fault}. {advice}")
