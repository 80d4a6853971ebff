"""The supported releases of mlx-lm. Check the version before importing any other file here."""

from prompt_lookup.core.errors import InputError, require

SUPPORTED = ">=0.32.2,<0.34"  # must match pyproject.toml
REMEDY = f'pip install "mlx-lm{SUPPORTED}", which needs Python 3.11 or later'


def unsupported_version() -> str | None:
    """Return the name of the installed release if it is unsupported, and otherwise None."""
    import mlx_lm
    from packaging.specifiers import SpecifierSet

    is_supported = SpecifierSet(SUPPORTED).contains(mlx_lm.__version__, prereleases=True)
    return None if is_supported else f"mlx-lm {mlx_lm.__version__}"


def require_mlx_lm(purpose: str) -> None:
    require(purpose, "mlx-lm", "mlx_lm")
    if installed := unsupported_version():
        raise InputError(f"{purpose} cannot run with {installed}; run: {REMEDY}")
