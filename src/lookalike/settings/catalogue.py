"""How a catalogue is read."""

from typing import Literal

from pydantic import Field

from lookalike.settings.base import Slice


class CatalogueSettings(Slice):
    labels: Literal["folder"] | None = Field(None, description="Take each image's parent folder as its label.")
    keep_columns: list[str] = Field([], description="More table columns to publish with each item.")
    allow: list[str] = Field([], description="Local folders and private hosts that a table may point to.")
    uri_column: str | None = Field(None, description="The table column that holds the image's path or URL.")
    id_column: str | None = Field(None, description="The table column that names the image.")
    label_column: str | None = Field(None, description="The table column that names the product.")
    category_column: str | None = Field(None, description="The table column that holds the coarser class.")
