"""A quick look at a recipe's data, before anything heavy is imported or downloaded."""

from itertools import islice
from typing import Any

from lora_bridge.data.parts import find_parts
from lora_bridge.data.row_type import RowType
from lora_bridge.data.sources import DatasetSource
from lora_bridge.data.template_source import read_template_file
from lora_bridge.errors import UserError
from lora_bridge.recipe.schema import DataSection

_ROWS_TO_CHECK = 100


def check_data(section: DataSection, row_type: RowType[Any, Any]) -> None:
    """Raises UserError if a local file is missing or its first rows are not of `row_type`. It skips Hub names."""
    if section.chat_template:
        read_template_file(section.chat_template)
    for part in find_parts(section):
        for source in part.sources:
            if isinstance(source, DatasetSource):
                continue
            if not list(islice(row_type.read(source, part.section), _ROWS_TO_CHECK)):
                raise UserError(f"{source} has no rows. Add some, or name other data.")
