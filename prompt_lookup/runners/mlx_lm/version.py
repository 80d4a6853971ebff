"""Which releases of mlx-lm we support. Ask before importing any other file of this folder."""

from prompt_lookup.core.errors import InputError, require

SUPPORTED = ">=0.32.2,<0.34"  # as in pyproject.toml
REMEDY = f'pip install "mlx-lm{SUPPORTED}", which needs Python 3.11 or later'


def unsupported_version() -> str | None:
    """The name of the release that is installed, if it is not one of those."""
    import mlx_lm
    from packaging.specifiers import SpecifierSet

    is_supported = SpecifierSet(SUPPORTED).contains(mlx_lm.__version__, prereleases=True)
    return None if is_supported else f"mlx-lm {mlx_lm.__version__}"


def require_mlx_lm(purpose: str) -> None:
    require(purpose, "mlx-lm", "mlx_lm")
    if installed := unsupported_version():
        raise InputError(f"{purpose} cannot run with {installed}; run: {REMEDY}")
