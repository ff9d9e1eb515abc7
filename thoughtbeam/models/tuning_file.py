"""Finds and reads the tuning of a model."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from thoughtbeam.errors import StartupError, format_validation_error
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.schema.tuning import Tuning

NO_TUNING = "none"
"""The value of the setting `tuning` that ignores a scorer's tuning."""
SCORER_METADATA_KEY = "tuning"


def load_tuning(setting: str | None, files: ModelFiles) -> Tuning | None:
    """Return the tuning that the setting `tuning` names, or else the scorer's. Raises `StartupError`."""
    if setting == NO_TUNING:
        return None
    if setting is None:
        return _read_scorer_tuning(files)
    tuning, digests = read_tuning(Path(setting).expanduser()), files.compute_digests()
    for name, digest in tuning.digests.items():
        if digests.get(name, digest) != digest:
            raise StartupError(
                f"the tuning {setting} was fitted to traces of another {name.split()[0]}: "
                "record a run with this one, and run `thoughtbeam tune` on it"
            )
    return tuning


def read_tuning(path: Path) -> Tuning:
    try:
        return _parse_tuning(path.read_bytes(), path)
    except OSError as error:
        raise StartupError(f"cannot read the tuning {path}: {error.strerror}") from None


def _read_scorer_tuning(files: ModelFiles) -> Tuning | None:
    if files.scorer is None or files.scorer.suffix != ".safetensors":
        return None
    if files.scorer == files.profile.scorer and files.profile.tuning:
        return read_tuning(files.profile.tuning)
    try:
        with safe_open(files.scorer, "numpy") as file:
            content = (file.metadata() or {}).get(SCORER_METADATA_KEY)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the scorer {files.scorer}: {error}") from None
    return _parse_tuning(content, files.scorer) if content else None


def _parse_tuning(content: str | bytes, path: Path) -> Tuning:
    try:
        return Tuning.model_validate_json(content)
    except ValidationError as error:
        cause = format_validation_error(error)[:200]
        raise StartupError(f"{path} does not hold a tuning that this release reads: {cause}") from None
