"""TRL's `GRPOTrainer`, as far as scripts use it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import trainer_pt_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import TrainOutput

from grpo.api import Trainer
from grpo.as_trl import folder, hub
from grpo.as_trl.config import GRPOConfig
from grpo.as_trl.settings import RUN, changed, translate, why_not_vllm
from grpo.errors import SetupError
from grpo.model import in_place
from grpo.model.reward_model import as_functions
from grpo.run.lifecycle import Lifecycle

# The steps of TRL's trainer, beside those of transformers'. A subclass's own would never be called here.
_TRLS_STEPS = """_calculate_rewards _compute_loss _generate _generate_and_score_completions _generate_single_turn
    _get_per_token_logps_and_entropies _get_tool_suffix_ids _log_completion_extra _log_metric _tokenize_prompts
    _tool_call_loop get_gamma_weights get_high_entropy_mask get_off_policy_mask""".split()
_FIXED = "args", "train_dataset", "eval_dataset", "reward_funcs", "processing_class", "optimizer", "num_generations"


class GRPOTrainer(Trainer):
    log_metrics, metrics_format = trainer_pt_utils.log_metrics, staticmethod(trainer_pt_utils.metrics_format)
    save_metrics, save_state = trainer_pt_utils.save_metrics, trainer_pt_utils.save_state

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
        adapter = peft_config or getattr(model, "active_peft_config", None)
        self._why_not_vllm = args.use_vllm and why_not_vllm(args, adapter, bool(rollout_func))
        config, refusals = translate(args, name, bool(self._why_not_vllm))
        options = {"trust_remote_code": args.trust_remote_code} | dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
        options = {key: own for key, own in options.items() if key not in ("torch_dtype", "attn_implementation")}
        options |= {"quantization_config": quantization_config} if quantization_config else {}
        refusals += self._refusals(model, optimizers, eval_dataset, options, bool(peft_config))
        if refusals or not config:
            raise SetupError("typed-grpo cannot honour these:\n" + "\n".join(f"- {own}" for own in refusals))

        self._hub = hub.Hub(args) if args.push_to_hub and args.should_save else None
        if isinstance(model, str | Path):
            model = in_place.load(name, config, peft_config, **options)
            processing_class = processing_class or in_place.load_tokenizer(name, options)
        funcs = as_functions(
            reward_funcs or [], config.chat_template_kwargs, args.trust_remote_code, reward_processing_classes
        )
        listeners = [*get_reporting_integration_callbacks(args.report_to), folder.CheckpointLinks, *(callbacks or ())]
        self.train_dataset, self.eval_dataset, self.reward_funcs = train_dataset, eval_dataset, funcs
        self.num_generations = args.num_generations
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
            callbacks=[
                *listeners,
                *([hub.Pusher(self._hub, self._save)] if self._hub and args.hub_strategy != "end" else []),
            ],
            **ours,
        )
        for note in self._notes():
            self._processes.say(f"Note: {note}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and name in vars(self):
            raise AttributeError(f"{name} cannot be replaced, as the trainer has been built from it. Make another.")
        super().__setattr__(name, value)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Afresh, unless it is told to resume. An earlier run in output_dir is moved aside."""
        if translate(self.args, self.config.model, bool(self._why_not_vllm)) != (self.config, []):
            raise SetupError("args has changed since the trainer was made. Make another trainer.")
        processes, output_dir = self._processes, Path(self.args.output_dir)
        if note := processes.on_main(lambda: folder.prepare(output_dir, resume_from_checkpoint)):
            processes.say(f"Note: {note}")
        self._run = Lifecycle(self.config, processes, self._tasks, self._record, resumes_anything=True)
        self._optimizer.state.clear()
        self.state.log_history = []
        if self._run.weights:
            self._warm_up = None
            in_place.restore(self.model, self._run.weights)
        elif self.args.eval_on_start:
            self.evaluate()
        summary = super().train()
        steps, seconds = self.state.global_step, summary["train_runtime"]
        metrics = {name: summary[name] for name in ("train_runtime", "train_loss")} | {"epoch": self.state.epoch}
        metrics["train_steps_per_second"] = steps / seconds
        metrics["train_samples_per_second"] = steps * self.config.prompts_per_step / self.config.parts / seconds
        return TrainOutput(steps, summary["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        return super().evaluate(eval_dataset, prefix=metric_key_prefix)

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
        target = self._hub if self._hub and not token else hub.Hub(self.args, token)
        return target.push(Path(self.args.output_dir), commit_message, revision)

    def create_model_card(self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None) -> None:
        if self._processes.is_main:
            output_dir = Path(self.args.output_dir)
            hub.write_card(output_dir, self.config.model, model_name or output_dir.absolute().name, dataset_name, tags)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        assert self._callbacks
        self._callbacks.record(logs)

    def is_local_process_zero(self) -> bool:
        return bool(self.state.is_local_process_zero)

    def is_world_process_zero(self) -> bool:
        return self._processes.is_main

    def _open(self, record: Mapping[str, Any]) -> None:
        """Only `train` says whether to resume, so the folder is claimed there."""
        self._record = record
        self._load(None, self.args)
        assert self._callbacks
        self.state, self.callback_handler = self._callbacks.state, self._callbacks.handler
        self._callbacks.log, self.optimizer = self.log, self._optimizer  # A subclass may have its own `log`.
        self._check_prompt_lengths()

    def _evaluation_on(self, rows: Any, task: str | None = None, generations: int | None = None) -> Any:
        evaluation = super()._evaluation_on(rows, task, self.args.num_generations_eval)
        evaluation.is_also_greedy = False  # A reward that was written for TRL may count on whole groups.
        return evaluation

    def _save(self, output_dir: Path) -> None:
        if self._processes.is_main:
            if not hasattr(self.model, "peft_config"):  # `from_pretrained` would put an earlier run's adapter on top.
                (output_dir / "adapter_config.json").unlink(missing_ok=True)
            self.policy.save(output_dir)

    def _refusals(
        self, model: Any, optimizers: Any, eval_dataset: Any, options: Mapping[str, Any], is_adapted: bool
    ) -> Iterator[str]:
        if any(own is not None for own in optimizers):
            yield "optimizers (set optim and lr_scheduler_type)"
        if self.args.eval_strategy != "no" and eval_dataset is None:
            yield "eval_strategy, with no eval_dataset"
        for method in sorted(set(dir(type(self))) - set(dir(GRPOTrainer))):
            if method in _TRLS_STEPS or hasattr(transformers.Trainer, method):
                yield f"your own {method}, which would never be called (give loss_func, advantage_func or rollout_func)"
        source = Path(str(model) if isinstance(model, str | Path) else model.config.name_or_path).resolve()
        if is_adapted and source.is_relative_to(Path(self.args.output_dir, RUN).resolve()):
            yield "an adapter on a checkpoint in this output_dir, which would be moved (choose another)"
        if not isinstance(model, str | Path) and options.get("quantization_config"):
            yield "quantization_config, with a model that is already loaded"
        config = in_place.config_of(model, options).get_text_config()
        if self.args.router_aux_loss_coef is None and vars(config).get("router_aux_loss_coef"):
            yield "the model's router_aux_loss_coef (set it to 0 in GRPOConfig to train without that loss)"

    def _notes(self) -> Iterator[str]:
        args, config = self.args, self.config
        if harmless := changed(args, "harmless"):
            yield f"these only tune TRL's own machinery, and do nothing here: {', '.join(harmless)}."
        if self._why_not_vllm:
            sampler = "rollout_func" if self._rollout_func else "our own decoder"
            yield f"{sampler} samples in vLLM's place: {self._why_not_vllm}."
        if args._is_stretched:
            size = (args.generation_batch_size or 0) // config.parts
            yield f"an update has {size} completions, so whole groups are dealt among {config.parts} updates."
        averages = args.loss_type == "bnpo" or args.entropy_coef
        if averages and (args.gradient_accumulation_steps * args.world_size > 1 or config.updates_per_generation != 1):
            yield "bnpo and the entropy bonus are means over a generation here, and over a micro-batch in TRL."
        if args.push_to_hub and "checkpoint" in args.hub_strategy.value:
            yield "the model is pushed at each save, but checkpoints are not."
        if args.metric_for_best_model and args.save_total_limit:
            yield "save_total_limit keeps the latest checkpoints, and makes no exception for the best."
        dropouts = [module.p for module in self.model.modules() if isinstance(module, torch.nn.Dropout)]
        if any(dropouts) and not args.disable_dropout:
            yield "dropout is off, as with disable_dropout, so that the policy that is trained is the one that sampled."

    def _check_prompt_lengths(self) -> None:
        """TRL used to cut a longer prompt, which changes the task."""
        limit, task = self.args.max_prompt_length, self._tasks[0]
        for number, row in enumerate(getattr(task.prompts, "rows", ()) if limit else ()):
            if (length := len(task.decoder.encode(row["prompt"], f"train_dataset[{number}]"))) > (limit or 0):
                advice = "A prompt is never cut here: leave that setting out, or filter the rows."
                raise SetupError(
                    f"train_dataset[{number}] has {length} tokens, and max_prompt_length is {limit}. {advice}"
                )
