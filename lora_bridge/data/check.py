"""A quick look at a recipe's data, before anything heavy is imported or downloaded."""

from itertools import islice

from lora_bridge.data.examples import read_questions, read_sft_examples
from lora_bridge.data.sources import DatasetSource, find_sources
from lora_bridge.data.template import read_template_file
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection

_ROWS_TO_CHECK = 100


def check_data(section: DataSection, task: str) -> None:
    """Raise UserError if a local file is missing or its first rows do not suit `task`. Hub names are not looked up."""
    if section.chat_template:
        read_template_file(section.chat_template)
    read = read_sft_examples if task == "sft" else read_questions
    for source in find_sources(section):
        if source is None or isinstance(source, DatasetSource):
            continue
        if not list(islice(read(source, section), _ROWS_TO_CHECK)):
            raise UserError(f"{source} has no rows. Add some, or name other data.")
