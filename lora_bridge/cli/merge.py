"""`lora-bridge merge`: writes the base model's checkpoint with the adapter added to its weights."""

import argparse

from lora_bridge.cli.adapter_input import add_adapter_arguments, add_out_argument, open_adapter, vacant_out_folder
from lora_bridge.terminal import show

_TOLERABLE_ERROR = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_adapter_arguments(parser)
    add_out_argument(parser)
    parser.add_argument("--float32", action="store_true", help="write fp32 weights, which keep a small update")
    parser.add_argument(
        "--stored-experts",
        action="store_true",
        help="if model.quantize rounded the experts in training, add the update to them as they are stored instead",
    )


def run(arguments: argparse.Namespace) -> int:
    from lora_bridge.formats.merging import merge_adapter
    from lora_bridge.formats.reading import decode_adapter

    out = vacant_out_folder(arguments)
    adapter, base = open_adapter(arguments)
    weights = decode_adapter(adapter, base.projections)
    quantize = None if arguments.stored_experts else base.source.quantize
    stats = merge_adapter(
        weights,
        base.projections,
        base.checkpoint_folder(),
        out,
        as_float32=arguments.float32,
        quantize=quantize,
        base_model=base.source.path,
        chat_template=adapter.chat_template,
        training=adapter.training,
        loaded_name=base.loaded_name,
        on_shard=lambda name: show(f"  {name}"),
    )
    show(f"Merged {len(weights)} projections into {out}.")
    if adapter.chat_template is not None:
        show("Its chat template is the one that came with the adapter.")
    if not any(out.glob("tokenizer*")):
        show("The base's folder has no tokenizer to copy. Add one before you serve this.")
    if getattr(base.config, "quantization_config", None):
        show("The weights are no longer quantised: rounding them again would erase the update.")
    if quantize:
        show(f"The experts have the {quantize} values that the adapter was trained on, stored unpacked.")
    elif method := adapter.quantize:
        show(f"warning: the adapter was trained on experts rounded to {method}, so this is not quite that model.")
    if not stats.update_squared:
        show("warning: the adapter's update is zero, so this is the base model.")
        return 0
    show(
        f"Rounding kept {stats.kept_share:.1%} of the update. "
        f"Its error is {stats.relative_error:.1%} of the update's norm."
    )
    if stats.relative_error > _TOLERABLE_ERROR:
        show("warning: this is not quite the model that was trained. Serve the adapter unmerged, or use --float32.")
    return 0
