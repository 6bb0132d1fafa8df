"""The Python blocks of each page and the examples of each public docstring run, and the docs are complete."""

import doctest
import importlib
import inspect
import re

import pytest
import torch

import fastsample as fs

from ..support.checks import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_page(page):
    """Returns the names that the page's code defines."""
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    if "transformers import" in code:
        pytest.importorskip("transformers")
    names = {"__name__": "docs"}
    exec(compile(code, page.name, "exec"), names)
    return names


def make_page_param(page):
    text = page.read_text()
    marks = [pytest.mark.slow] if re.search(r"transformers import|torch\.compile\(|torch\.distributed", text) else []
    return pytest.param(page, id=page.name, marks=marks + [pytest.mark.download] * ("from_pretrained(" in text))


@pytest.mark.parametrize("page", [make_page_param(page) for page in PAGES])
def test_page_runs(page):
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


def test_the_api_page_lists_every_export():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in fs.__all__ if not re.search(rf"fs\.{name}\b", text)] == []


def test_the_version_is_that_of_the_package_metadata():
    assert f'\nversion = "{fs.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def is_result_type(public_object):
    """Users never construct one, so it needs no example."""
    return inspect.isclass(public_object) and (public_object.__doc__ or "").startswith("The result of")


def list_public_objects(module_name):
    """The exported functions and classes, and the public methods of the classes that users construct."""
    module = importlib.import_module(module_name)
    objects = [getattr(module, name) for name in module.__all__]
    members = [
        item for cls in objects if inspect.isclass(cls) and not is_result_type(cls) for item in vars(cls).items()
    ]
    return objects + [member for name, member in members if inspect.isfunction(member) and not name.startswith("_")]


def list_docstring_errors(public_object):
    docstring, signature = inspect.getdoc(public_object) or "", inspect.signature(public_object)
    parameters = [name for name in signature.parameters if name != "self"]
    if is_result_type(public_object):
        parameters, sections = getattr(public_object, "_fields", ()), []
    elif inspect.isclass(public_object):
        sections = ["Args", "Example"]
    else:
        sections = ["Args", "Raises", "Example"] + ["Returns"] * (signature.return_annotation is not None)
    documented = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, *]+)(?: \(.*\))?:", docstring, re.MULTILINE)))
    missing = [section for section in sections if f"\n{section}:" not in docstring]
    missing += [name for name in parameters if name not in documented]
    return [f"{public_object.__qualname__} lacks {name}" for name in missing]


MODULES = pytest.mark.parametrize(
    "module_name", ["fastsample", "fastsample.distributed", pytest.param("fastsample.hf", marks=pytest.mark.slow)]
)


@MODULES
def test_docstrings_have_every_section_and_parameter(module_name):
    pytest.importorskip(module_name, exc_type=ImportError)
    errors = [error for item in list_public_objects(module_name) for error in list_docstring_errors(item)]
    assert not errors, "\n".join(errors)


@MODULES
def test_docstring_examples_run(module_name):
    pytest.importorskip(module_name, exc_type=ImportError)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for item in list_public_objects(module_name):
        names = {"torch": torch, "fs": fs}
        runner.run(doctest.DocTestParser().get_doctest(item.__doc__ or "", names, item.__qualname__, None, 0))
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("module_name", ["fastsample", "fastsample.distributed"])
def test_signatures_list_every_keyword(module_name):
    for item in list_public_objects(module_name):
        kinds = [parameter.kind for parameter in inspect.signature(item).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds, item.__qualname__
