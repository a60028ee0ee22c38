"""The documentation site: `sphinx-build -W docs docs/_build`."""

import re
import sys

import cshmm_jax
import storm_jax

project = "storm-jax"
author = "The storm-jax developers"
release = storm_jax.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "scanpydoc.definition_list_typed_field",
    "sphinx_copybutton",
]
exclude_patterns = ["_build", "measurements/*"]
templates_path = ["_templates"]
default_role = "literal"
smartquotes = False  # Readers paste quoted options.
myst_heading_anchors = 4

autosummary_ignore_module_all = False
autodoc_member_order = "bysource"
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_attr_annotations = False  # The star of jaxtyping's `*batch` would start an emphasis.
napoleon_custom_sections = ["Returns"]  # Ours are sentences, not lists of types.

html_theme = "sphinx_book_theme"
html_title = project
html_show_copyright = False
html_theme_options = {"max_navbar_depth": 2, "navbar_persistent": []}

# Document `tl` and `pl` under the names that users type.
for package in (storm_jax, cshmm_jax):
    for name in ("tl", "pl"):
        sys.modules[f"{package.__name__}.{name}"] = getattr(package, name)

PART = r"""
(measurements-\2)=
## \1

```{include} measurements/\2.md
:heading-offset: 1
:relative-docs: ../
```
"""


def join_measurements(app, page, source):
    """A repository browser shows a list of files. The site shows them as one page."""
    text = source[0]
    if page == "measurements":
        text = re.sub(r"(?m)^- \[(.+)\]\(measurements/(.+)\.md\)$", PART, text)
    text = re.sub(r"\]\([./]*measurements/([\w-]+)\.md\)", r"](#measurements-\1)", text)
    source[0] = re.sub(r"measurements/[\w-]+\.md#", "measurements.md#", text)


def setup(app):
    app.connect("source-read", join_measurements)
