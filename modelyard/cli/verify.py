"""`modelyard verify`."""

from typing import Annotated

import typer

from modelyard.cli.arguments import ModelName, Settings, Target, open_pipeline
from modelyard.errors import ModelError


def verify(
    target: Target,
    model: ModelName = None,
    settings: Settings = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The source model of an export that was made from a folder.")
    ] = None,
) -> None:
    """Compare a pipeline's graphs with transformers. Needs the torch extra."""
    from modelyard import verification

    with open_pipeline(target, model, settings) as pipe:
        try:
            print(verification.verify(pipe, reference=reference))
        except verification.VerificationError as error:
            print(error.report)
            raise ModelError("The pipeline differs from the reference by more than its precision allows.") from None
