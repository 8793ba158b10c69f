"""Models on the Hugging Face hub, named `hf://OWNER/NAME[@REVISION][/FILE]`."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from aerodet.errors import AerodetError

PREFIX = "hf://"


def download_model(address: str) -> Path:
    """Return a model's file in the hub's cache, after fetching it if it is not there yet."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    match = re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?", address.removeprefix(PREFIX))
    if not match:
        raise AerodetError(f"{address}: write hf://OWNER/NAME, or hf://OWNER/NAME/FILE.")
    repository, revision, file = match.groups()

    def download(name: str) -> Path:
        return Path(hf_hub_download(repository, name, revision=revision))

    usual = ["model.safetensors"] * bool(find_spec("detectron2")) + ["model.onnx"]
    try:
        if file:
            return download(file)
        for name in usual:  # unlike a listing, this also works from the cache alone
            with suppress(errors.EntryNotFoundError):
                return download(name)
        files = list_repo_files(repository, revision=revision)
        if len(exports := [name for name in files if name.endswith(".onnx")]) == 1:
            return download(exports[0])
    except errors.RepositoryNotFoundError:
        raise AerodetError(
            f"{address}: there is no such repository, or it needs a login (`hf auth login`)."
        ) from None
    except Exception as error:  # the hub's client also passes on its HTTP library's own errors
        cause = " ".join(str(error).split())[:300]
        raise AerodetError(f"{address} could not be downloaded: {cause}") from None
    if exports:
        raise AerodetError(
            f"{address} has several models. Name one, such as {address}/{exports[0]}"
        )
    if "model.safetensors" in files:
        raise AerodetError(f"{address} has no ONNX file, and its model.safetensors needs PyTorch.")
    raise AerodetError(f"{address} has neither a model.safetensors nor an .onnx file.")
