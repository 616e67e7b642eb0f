"""The reference pages equal the output of docs/generate_reference.py."""

import runpy
from pathlib import Path

import pytest

from dlfm_jax.config import CONFIG_KEYS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page_name", ["config.md", "api.md"])
def test_reference_page_is_current(page_name):
    render_page = runpy.run_path(str(DOCS_DIRECTORY / "generate_reference.py"))["PAGE_RENDERERS"][page_name]
    assert (DOCS_DIRECTORY / page_name).read_text("utf-8") == render_page(), "Run python docs/generate_reference.py"


def test_config_page_describes_every_key():
    page = (DOCS_DIRECTORY / "config.md").read_text("utf-8")
    assert [key for key in CONFIG_KEYS if f"| `{key}` |" not in page] == []
