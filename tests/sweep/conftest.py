from tests.checkpoint.conftest import cli, src

__all__ = ["cli", "src"]
