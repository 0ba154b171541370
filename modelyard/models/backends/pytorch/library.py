"""Calls into transformers: quiet, with its errors named, and never running a folder's code."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelyard.errors import ModelError, ModelyardError, require


def import_transformers(purpose: str = "The torch backend") -> Any:
    require("torch", extra="torch", purpose=purpose)  # transformers imports without it, and then can do nothing
    return require("transformers", extra="torch", purpose=purpose)


@contextlib.contextmanager
def blamed(failure: str) -> Iterator[None]:
    try:
        yield
    except ModelyardError:
        raise
    except Exception as error:
        raise ModelError(f"{failure}: {error}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' progress bars and notes, such as on the weights that an encoder leaves."""
    logging = import_transformers().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, arguments, keywords: bar(*arguments, **{**keywords, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def load_pretrained(auto_class: str, folder: Path, dtype: str) -> tuple[Any, dict[str, Any]]:
    """The model, and the names of the tensors that it lacked or had no place for."""
    with quiet():
        model, report = getattr(import_transformers(), auto_class).from_pretrained(
            folder,
            dtype=dtype,
            output_loading_info=True,
            local_files_only=True,
            trust_remote_code=False,
            attn_implementation=None,  # config.json could otherwise name kernels to download and run
            experts_implementation=None,
        )
    return model.eval(), report


def load_image_processor(folder: Path, purpose: str) -> Any:
    """The variant that runs on Pillow, and so needs no torchvision."""
    library = import_transformers(purpose)
    with blamed(f"transformers cannot load the image processor of {folder}"), quiet():
        return library.AutoImageProcessor.from_pretrained(
            folder, backend="pil", local_files_only=True, trust_remote_code=False
        )
