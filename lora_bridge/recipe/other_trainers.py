"""Answers a key that is habit from transformers, TRL, PEFT, Axolotl, Unsloth, LLaMA-Factory or Megatron with ours.

Such a key is never taken in place of ours, since many mean something slightly different.
"""

from typing import NamedTuple


class _Answer(NamedTuple):
    names: str  # theirs, between spaces
    key: str | None  # ours
    note: str = ""


_ANSWERS = (
    _Answer("model_name_or_path model_name model_id base_model pretrained_model_name_or_path", "model.path"),
    _Answer("model_revision", "model.revision"),
    _Answer("bf16 fp16 torch_dtype mixed_precision pure_bf16", "model.dtype", "It is bfloat16 or float32."),
    _Answer(
        "load_in_4bit qlora quantization quantization_bit quantization_config quantization_method bnb_4bit_quant_type "
        "bnb_4bit_compute_dtype bnb_4bit_use_double_quant use_bnb_nested_quant",
        "model.quantize",
        "For 4 bits, set it to nf4.",
    ),
    _Answer("load_in_8bit load_in_fp8", "model.quantize", "For 8 bits, set it to fp8."),
    _Answer("r dim lora_r lora_dim", "lora.rank"),
    _Answer(
        "target_modules target_parameters lora_target lora_target_modules lora_target_parameters lora_target_linear",
        "lora.targets",
    ),
    _Answer(
        "modules_to_save lora_modules_to_save additional_target",
        "lora.targets",
        "Its values 'embeddings' and 'head' adapt those layers.",
    ),
    _Answer("exclude_modules", "lora.exclude"),
    _Answer("use_rslora peft_use_rslora", "lora.rslora"),
    _Answer("loraplus_lr_ratio", "lora.b_lr_ratio"),
    _Answer("adapter_name_or_path lora_model_dir", "lora.init_from"),
    _Answer("dataset datasets dataset_name dataset_dir data_files train_file train_dataset", "data.path"),
    _Answer("dataset_mixer interleave_probs mix_strategy", "data.path", "List the sources there, each with a weight."),
    _Answer("dataset_config dataset_config_name", "data.subset"),
    _Answer("dataset_train_split", "data.split"),
    _Answer("dataset_test_split", "data.eval_split"),
    _Answer("eval_dataset test_datasets validation_file", "data.eval_path"),
    _Answer("val_set_size val_size test_size", "data.eval_rows", "It is a number of rows."),
    _Answer("dataset_text_field", "data.columns.text"),
    _Answer("field_messages", "data.columns.messages"),
    _Answer("field_chosen chosen_key", "data.columns.chosen"),
    _Answer("field_rejected rejected_key", "data.columns.rejected"),
    _Answer("default_system", "data.system_prompt"),
    _Answer("chat_template_path chat_template_jinja template", "data.chat_template", "Unset, it is the model's own."),
    _Answer("chat_template_kwargs", "data.template_args"),
    _Answer("seq_length max_seq_length max_seq_len sequence_len cutoff_len max_prompt_length", "data.max_length"),
    _Answer("num_train_epochs num_epochs n_epochs max_epochs total_epochs epoch", "train.epochs"),
    _Answer("max_steps train_iters", "train.steps"),
    _Answer("global_batch_size train_batch_size", "train.batch_size"),
    _Answer(
        "gradient_accumulation_steps gradient_accumulation grad_accum grad_accum_steps accumulate_grad_batches",
        "train.batch_size",
        "It counts the rows of a whole step, and gradients add up until it is reached: set it to "
        "train.micro_batch_size x accumulation steps x GPUs.",
    ),
    _Answer(
        "per_device_train_batch_size per_device_eval_batch_size per_device_batch_size eval_batch_size",
        "train.micro_batch_size",
        "The rows of a whole step are train.batch_size.",
    ),
    _Answer("learning_rate", "train.lr"),
    _Answer("lr_scheduler_type lr_scheduler scheduler lr_decay_style", "train.schedule"),
    _Answer(
        "warmup warmup_ratio warmup_fraction lr_warmup_fraction lr_warmup_iters num_warmup_steps",
        "train.warmup_steps",
        "A number below 1, such as 0.1, is a fraction of the run.",
    ),
    _Answer("adam_beta1 adam_beta2", "train.betas"),
    _Answer("adam_epsilon adam_eps", "train.eps"),
    _Answer("clip_grad gradient_clipping", "train.max_grad_norm"),
    _Answer("gradient_checkpointing use_gradient_checkpointing activation_checkpointing", "train.recompute"),
    _Answer("random_state data_seed", "train.seed"),
    _Answer(
        "eval_steps eval_interval eval_strategy evaluation_strategy evals_per_epoch",
        "train.eval_every",
        "It is a number of steps. Unset, a run with train.epochs evaluates after each epoch.",
    ),
    _Answer("save_steps save_interval save_strategy saves_per_epoch", "train.save_every", "It is a number of steps."),
    _Answer("save_total_limit", "train.keep_checkpoints"),
    _Answer(
        "load_best_model_at_end metric_for_best_model greater_is_better",
        "train.keep_best",
        "It goes by the held-out loss, or the reward in GRPO and the KL in distillation.",
    ),
    _Answer("early_stopping early_stopping_patience early_stopping_steps", "train.patience"),
    _Answer("stage rl rlhf_type", "task"),
    _Answer("tensor_parallel_size tensor_model_parallel_size", "parallel.tp"),
    _Answer("pipeline_parallel_size pipeline_model_parallel_size", "parallel.pp"),
    _Answer("context_parallel_size", "parallel.cp"),
    _Answer("expert_parallel_size expert_model_parallel_size", "parallel.ep"),
    _Answer("num_generations", "grpo.group_size"),
    _Answer("reward_funcs reward_weights", "grpo.reward"),
    _Answer("loss_type", "grpo.loss", "DPO always uses its original loss, which TRL calls sigmoid."),
    _Answer("epsilon_high", "grpo.clip_high"),
    _Answer("num_iterations", "grpo.updates_per_rollout"),
    _Answer("mask_truncated_completions", "grpo.mask_truncated"),
    _Answer("max_completion_length", "rollout.max_new_tokens"),
    _Answer("use_vllm vllm_mode fast_inference", "rollout.backend"),
    _Answer("vllm_server_base_url vllm_server_host vllm_server_port", "rollout.url"),
    _Answer("dpo_beta pref_beta rl_beta", "dpo.beta"),
    _Answer(
        "ref_model ref_model_name_or_path ref_model_adapters ref_adapter_name",
        "lora.init_from",
        "The reference is that adapter, or else the base, so no second model is loaded.",
    ),
    _Answer("precompute_ref_log_probs precompute_ref_batch_size", None, "The reference is scored in each step."),
    _Answer(
        "pref_loss pref_ftx label_smoothing dpo_label_smoothing rpo_alpha ld_alpha f_divergence_type use_weighting "
        "dpo_use_weighting loss_weights reference_free sync_ref_model",
        None,
        "DPO uses its original loss, with dpo.beta and a fixed reference.",
    ),
    _Answer("truncation_mode", "data.too_long"),
    _Answer("teacher_model teacher_model_name_or_path teacher_model_server_url", "distill.teacher"),
    _Answer("lmbda seq_kd", None, "Distillation always trains on the student's own answers, by the reverse KL."),
    _Answer("report_to use_tensorboard", "log.tensorboard", "For W&B, set log.wandb_project."),
    _Answer(
        "packing sample_packing neat_packing padding_free group_by_length",
        None,
        "Rows are packed wherever the model allows it.",
    ),
    _Answer("optim optimizer", None, "The optimizer is AdamW, with train.betas, train.eps and train.weight_decay."),
    _Answer("logging_steps log_interval", None, "Every step is logged, in metrics.jsonl."),
    _Answer("plot_loss", None, "A run draws curves.png if matplotlib is installed."),
    _Answer(
        "resume_from_checkpoint auto_resume_from_checkpoints overwrite_output_dir",
        None,
        "The same command resumes the run in output_dir. To start again, choose another output_dir.",
    ),
    _Answer(
        "assistant_only_loss completion_only_loss train_on_inputs train_on_prompt train_on_responses_only",
        None,
        "The assistant's turns are learnt, or all of a text row: `lora-bridge preview` shows the spans.",
    ),
    _Answer("adapter finetuning_type use_peft task_type do_train", None, "Every run trains a LoRA adapter."),
    _Answer(
        "attn_implementation flash_attention flash_attn use_liger_kernel", None, "Kernels are chosen automatically."
    ),
    _Answer("deepspeed fsdp fsdp_config", None, "Launch with torchrun, and split the model with the parallel keys."),
    _Answer("push_to_hub hub_model_id", None, "Upload the adapter's folder afterwards, with `hf upload`."),
)
_BY_NAME = {name: answer for answer in _ANSWERS for name in answer.names.split()}


def advice_for(name: str) -> str | None:
    """Returns what to write in place of another trainer's key, given without its section, or None if it is not one."""
    answer = _BY_NAME.get(name)
    if answer is None:
        return None
    return f"Did you mean {answer.key!r}? {answer.note}".strip() if answer.key else f"Remove it. {answer.note}"
