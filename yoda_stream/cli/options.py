"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Settings file; by default yoda.toml, if there is one."),
]
Broker = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers, with commas.")
]
Namespace = Annotated[str | None, typer.Option(help="The prefix of every topic and group.")]
Events = Annotated[
    Path,
    typer.Argument(help="CSV, JSON Lines or Parquet; gzipped or a directory of parts is fine."),
]
Catalog = Annotated[Path | None, typer.Option(metavar="FILE", help="The product catalogue.")]
Format = Annotated[str | None, typer.Option("--format", metavar="NAME", help="The events' format.")]
CatalogFormat = Annotated[str | None, typer.Option(metavar="NAME", help="The catalogue's format.")]
FeedFormat = Annotated[
    str | None,
    typer.Option("--format", "--catalog-format", metavar="NAME", help="The feed's format."),
]
Top = Annotated[int | None, typer.Option(metavar="N", help="Items in a list.")]
Exclude = Annotated[
    str | None, typer.Option(metavar="none|current|seen", help="The items that a list excludes.")
]
