"""Declares the keys of a recipe, with their types and defaults. docs/recipes.md says what each one means."""

import fractions
import math
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from lora_bridge.spec import Backend, ExpertMode, LoraSpec

LossForm = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]
_TOKENS_FOR_A_REPLY = 256
Fraction = Annotated[float, Field(ge=0, lt=1)]

# These limits are far above any real run. They turn a slip of the keyboard into an error, in place of a hang.
MAX_STEPS = 10_000_000_000
_MAX_SAMPLES_PER_STEP = 10_000_000
_Rank = Annotated[int, Field(gt=0, le=65_536)]
_Count = Annotated[int, Field(gt=0, le=1_000_000)]


class Section(BaseModel):
    """The base of every part of a recipe. It is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSection(Section):
    path: str
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    revision: str | None = None
    trust_remote_code: bool = False
    keep_packed: bool = True
    quantize: Literal["nf4", "fp8"] | None = None


class LoraSection(Section):
    rank: _Rank = 32
    alpha: PositiveFloat = 32.0
    dropout: Fraction = 0.0
    targets: Annotated[list[str], Field(min_length=1)] = ["all-linear"]
    exclude: list[str] = []
    experts: ExpertMode = "per_expert"
    expert_rank: _Rank | Literal["top_k"] | None = None
    rslora: bool = False
    b_lr_ratio: PositiveFloat = 1.0
    backend: Backend = "auto"
    init_from: str | None = None


class ColumnsSection(Section):
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    label: str | None = None
    chosen: str | None = None
    rejected: str | None = None


class SourceSection(Section):
    """One entry of a list in `data.path`. A key that is None has the value that the `data` section gives it."""

    path: str
    weight: Annotated[float, Field(gt=0, le=1_000_000)] = 1.0
    name: str | None = None
    subset: str | None = None
    split: str | None = None
    eval_path: str | None = None
    eval_split: str | None = None
    eval_rows: NonNegativeInt | None = None
    columns: ColumnsSection | None = None
    system_prompt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _without_unset_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}


class DataSection(Section):
    path: str | list[SourceSection]
    subset: str | None = None
    split: str = "train"
    eval_path: str | None = None
    eval_split: str | None = None
    eval_rows: PositiveInt | None = None
    columns: ColumnsSection = ColumnsSection()
    system_prompt: str | None = None
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    max_length: PositiveInt = 2048
    too_long: Literal["skip", "truncate", "error"] = "skip"
    shuffle: bool = True
    allow_change: bool = False

    @property
    def sources(self) -> list[SourceSection]:
        """The entries of `path`, as a list even if it is one path."""
        return [SourceSection(path=self.path)] if isinstance(self.path, str) else self.path

    def for_source(self, source: SourceSection) -> "DataSection":
        """Returns the section that reads this source alone. Its `eval_rows: 0` holds nothing out."""
        own = {key: value for key, value in source if value is not None and key not in ("weight", "name")}
        section = self.model_copy(update=own)
        return section.without_held_out() if source.eval_rows == 0 else section

    def without_held_out(self) -> "DataSection":
        return self.model_copy(update={"eval_path": None, "eval_split": None, "eval_rows": None})


class TrainSection(Section):
    steps: Annotated[int, Field(gt=0, le=MAX_STEPS)] | None = 100  # Loading makes it None if `epochs` is set.
    epochs: Annotated[float, Field(gt=0, le=MAX_STEPS)] | None = None
    batch_size: _Count = 32
    micro_batch_size: PositiveInt = 1
    lr: NonNegativeFloat = 1e-4
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt | Fraction = 0
    min_lr: NonNegativeFloat = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    recompute: bool | Literal["selective"] = False
    offload_activations: bool = False
    expert_chunk_tokens: PositiveInt | None = None
    seed: NonNegativeInt = 0
    eval_every: PositiveInt | None = None
    require_gpu: bool = False
    save_every: PositiveInt = 50
    keep_checkpoints: PositiveInt = 2
    max_skipped_steps: PositiveInt = 5
    keep_best: bool = False
    patience: PositiveInt | None = None
    stop_at: float | None = None

    @property
    def keeps_best(self) -> bool:
        """Whether the run writes best/. One that stops for lack of progress always does, as its last step is worse."""
        return self.keep_best or self.patience is not None

    def num_steps(self, rows_per_epoch: int) -> int:
        """Returns the length of the run, which `epochs` gives only together with the size of the data."""
        if not self.epochs:
            return self.steps or 0
        # Through the decimal text, since 0.07 * 100 in floating point would round up to 8.
        return math.ceil(fractions.Fraction(str(self.epochs)) * rows_per_epoch / self.batch_size)

    @property
    def watches_held_out(self) -> bool:
        return self.keeps_best or self.stop_at is not None


class ParallelSection(Section):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1
    etp: PositiveInt = 1
    vpp: PositiveInt = 1
    sequence_parallel: bool = True
    timeout: Annotated[float, Field(ge=1, le=7 * 24 * 3600)] = 3600.0


class MegatronSection(Section):
    distributed_optimizer: bool = True
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    provider: dict[str, Any] = {}


class GrpoSection(Section):
    group_size: Annotated[int, Field(ge=2)] = 8
    reward: str | dict[str, float] | None = "math"
    tools: str | None = None
    environment: str | None = None
    reward_timeout: PositiveFloat = 30.0
    reward_concurrency: Annotated[int, Field(gt=0, le=4096)] = 64
    resample_flat_groups: bool | Annotated[int, Field(ge=0, le=100)] = False
    overlong_tokens: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    loss: LossForm = "dapo"
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    clip_high: PositiveFloat | None = None
    kl_coef: NonNegativeFloat = 0.0
    updates_per_rollout: _Count = 1
    mini_batches: _Count | None = None
    importance_cap: Annotated[float, Field(ge=1)] | None = 2.0
    mask_truncated: bool = False
    routing_replay: bool = False
    max_logprob_gap: PositiveFloat = 0.05
    mask_gap_above: PositiveFloat | None = None

    @property
    def reward_names(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else list(self.reward or ())

    @property
    def num_resampling_rounds(self) -> int:
        return 3 if self.resample_flat_groups is True else int(self.resample_flat_groups)

    @property
    def num_mini_batches(self) -> int:
        return self.mini_batches or self.updates_per_rollout


class DpoSection(Section):
    beta: PositiveFloat = 0.1


class DistillSection(Section):
    teacher: str | None = None
    teacher_backend: Literal["vllm", "sglang"] | None = None
    answers_per_prompt: Annotated[int, Field(gt=0, le=1024)] = 4


def _one_or_several(urls: str | list[str] | None) -> str | list[str] | None:
    """Unwraps a list of one, since the command line gives every value of a key that takes lists as a list."""
    return next(iter(urls), None) if isinstance(urls, list) and len(urls) < 2 else urls


class RolloutSection(Section):
    backend: Literal["local", "vllm", "sglang"] = "local"
    url: Annotated[str | list[str] | None, AfterValidator(_one_or_several)] = None
    max_new_tokens: Annotated[int, Field(gt=0, le=10_000_000)] = 1024
    max_turns: Annotated[int, Field(gt=0, le=10_000)] = 1
    max_episode_tokens: Annotated[int, Field(gt=0, le=10_000_000)] | None = None
    max_staleness: Annotated[int, Field(ge=0, le=1)] = 0
    temperature: PositiveFloat = 1.0
    batch_size: PositiveInt = 256
    cuda_graphs: bool = True
    timeout: Annotated[float, Field(gt=0, le=1_000_000_000)] = 1200.0
    retries: NonNegativeInt = 3
    adapter_dir: str | None = None

    @property
    def most_tokens(self) -> int:
        """The most tokens that can follow a prompt: the model's, and those of tools and environments."""
        # A reply and its markup get a little room even where the model's turns are very short.
        usual = self.max_turns * self.max_new_tokens + (self.max_turns - 1) * _TOKENS_FOR_A_REPLY
        return self.max_episode_tokens or usual

    @property
    def urls(self) -> list[str]:
        """Returns the address of each server."""
        return [self.url] if isinstance(self.url, str) else self.url or []


class LogSection(Section):
    tensorboard: bool = False
    wandb_project: str | None = None
    sample_answer: bool = False


class Recipe(Section):
    """Holds every setting of one training run."""

    task: Literal["sft", "grpo", "dpo", "distill"] = "sft"
    engine: Literal["auto", "transformers", "megatron"] = "auto"
    output_dir: str
    model: ModelSection
    lora: LoraSection = LoraSection()
    data: DataSection
    train: TrainSection = TrainSection()
    parallel: ParallelSection = ParallelSection()
    megatron: MegatronSection = MegatronSection()
    grpo: GrpoSection = GrpoSection()
    dpo: DpoSection = DpoSection()
    distill: DistillSection = DistillSection()
    rollout: RolloutSection = RolloutSection()
    log: LogSection = LogSection()

    @model_validator(mode="after")
    def _check_rollout_size(self) -> "Recipe":
        count = self.train.batch_size * self.grpo.group_size
        if count > _MAX_SAMPLES_PER_STEP:
            raise ValueError(
                f"train.batch_size times grpo.group_size is {count:,} completions a step, "
                f"and the limit is {_MAX_SAMPLES_PER_STEP:,}. Lower one of them."
            )
        return self

    @model_validator(mode="after")
    def _check_offload(self) -> "Recipe":
        if self.train.offload_activations and not self.train.recompute:
            raise ValueError(
                "train.offload_activations moves the activations that recompute keeps. Set train.recompute=true too."
            )
        return self

    def lora_spec(self) -> LoraSpec:
        """Returns the `lora` section as the `LoraSpec` that `inject` takes, seeded with `train.seed`."""
        return LoraSpec(**self.lora.model_dump(exclude={"b_lr_ratio", "init_from"}), seed=self.train.seed)
